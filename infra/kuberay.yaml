# A Ray cluster on GKE, for KubeRay 1.6 or newer. See docs/tpus.md.
# Written by `slicerl infra`. Give it to `kubectl apply -f` once these commands have made its image and node pools:
#
#   docker build --platform linux/amd64 -f infra/Dockerfile -t IMAGE .
#   docker push IMAGE
#   pool() { gcloud container node-pools create "$@" --cluster slicerl --location us-central1-a --spot \
#     --enable-autoscaling --num-nodes 0 --system-config-from-file infra/gke-nodes.yaml; }
#   for n in $(seq 2); do pool v5litepod-32-$n --machine-type ct5lp-hightpu-4t --tpu-topology 4x8 --max-nodes 8; done
#   pool v5litepod-8 --machine-type ct5lp-hightpu-8t --min-nodes 0 --max-nodes 5
apiVersion: v1
kind: ServiceAccount
metadata:
  name: slicerl
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: "slicerl"
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 600
    env:
      # Ray launches 10 hosts at a time, and KubeRay drops those that do not make a whole slice.
      - {name: AUTOSCALER_MAX_CONCURRENT_LAUNCHES, value: "4096"}

  headGroupSpec:
    serviceType: ClusterIP # The dashboard is reached with `kubectl port-forward`.
    rayStartParams: {}
    template:
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      spec:
        serviceAccountName: slicerl
        containers:
          - name: ray-head
            image: "IMAGE"
            env:
              # `ray job stop` waits this long for a run to save. Ray's own 3 s are too few.
              - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "600"}
            envFrom: &secrets
              - secretRef: {name: slicerl-secrets, optional: true}
            resources:
              limits: {cpu: "6", memory: 24Gi}

  # A replica is a whole slice, and a pod takes all the chips of its host.
  # Each group has room for one slice more than the run holds.
  workerGroupSpecs:
    - groupName: v5litepod-32
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      numOfHosts: 8
      # The chips of one host. A run asks for all of a slice's, so that every host is launched.
      resources: {TPU-v5litepod-32-chips: "4"}
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: slicerl
          nodeSelector:
            cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
            cloud.google.com/gke-tpu-topology: 4x8
            cloud.google.com/gke-spot: "true"
          containers:
            - name: ray-worker
              image: "IMAGE"
              envFrom: *secrets
              resources:
                limits: {cpu: "100", memory: 160Gi, google.com/tpu: "4"}
    - groupName: v5litepod-8
      replicas: 0
      minReplicas: 0
      maxReplicas: 5
      numOfHosts: 1
      # The chips of one host. A run asks for all of a slice's, so that every host is launched.
      resources: {TPU-v5litepod-8-chips: "8"}
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: slicerl
          nodeSelector:
            cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
            cloud.google.com/gke-tpu-topology: 2x4
            cloud.google.com/gke-spot: "true"
          containers:
            - name: ray-worker
              image: "IMAGE"
              envFrom: *secrets
              resources:
                limits: {cpu: "201", memory: 320Gi, google.com/tpu: "8"}
