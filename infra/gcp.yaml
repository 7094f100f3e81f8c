# A Ray cluster on GCP: a CPU head, and TPU slices that start when a job asks for them. See docs/tpus.md.
# Written by `slicerl infra`. Replace the project's placeholder, then give it to `ray up` in the repository's root.
cluster_name: "slicerl"
auth_mode: token
max_workers: 7 # Here a worker is a whole slice.
upscaling_speed: 10
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: "PROJECT_ID"
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 8}
    node_config:
      machineType: n2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts

  # `resources` are those of one host. Each type has room for one slice more than the run holds.
  v5litepod-32:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 112, TPU: 4}
    node_config:
      acceleratorType: v5litepod-32
      runtimeVersion: v2-alpha-tpuv5-lite
      schedulingConfig: {spot: true}
      serviceAccount:
        email: slicerl-worker@PROJECT_ID.iam.gserviceaccount.com
        # The account's roles are what limits it.
        scope: ["https://www.googleapis.com/auth/cloud-platform"]
  v5litepod-8:
    min_workers: 0
    max_workers: 5
    resources: {CPU: 224, TPU: 8}
    node_config:
      acceleratorType: v5litepod-8
      runtimeVersion: v2-alpha-tpuv5-lite
      schedulingConfig: {spot: true}
      serviceAccount:
        email: slicerl-worker@PROJECT_ID.iam.gserviceaccount.com
        # The account's roles are what limits it.
        scope: ["https://www.googleapis.com/auth/cloud-platform"]

file_mounts:
  ~/slicerl/pyproject.toml: pyproject.toml
  ~/slicerl/README.md: README.md
  ~/slicerl/src: src
  ~/slicerl/infra: infra
  ~/slicerl/submodules: submodules
rsync_exclude: [.git, .venv, __pycache__]

# TPU VM images have no Python 3.12, so uv brings one.
setup_commands:
  - curl --retry 5 -LsSf https://astral.sh/uv/0.13.15/install.sh | UV_NO_MODIFY_PATH=1 sh
  - test -d ~/venv || ~/.local/bin/uv venv --managed-python --python 3.12 ~/venv
  - grep -q venv/bin ~/.bashrc || echo 'export VIRTUAL_ENV=~/venv PATH=~/venv/bin:~/.local/bin:$PATH' >> ~/.bashrc
  - sh ~/slicerl/infra/install.sh
head_setup_commands: [] # Ray's default installs an old Google client.

# The second autoscaler counts each host of a slice against max_workers, so the head runs the first.
head_start_ray_commands:
  - ray stop
  - >-
    . ~/slicerl/infra/environment.sh;
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - >-
    setsid --fork flock --nonblock ~/clean_up.lock
    python ~/slicerl/infra/clean_up.py ~/ray_bootstrap_config.yaml >> ~/clean_up.log 2>&1 < /dev/null;
    sleep 1
worker_start_ray_commands:
  - ray stop
  # The TPU runtime of v5e and newer then starts and stops faster. JAX warns if this has failed.
  - echo always | sudo tee /sys/kernel/mm/transparent_hugepage/enabled || true
  - . ~/slicerl/infra/environment.sh; ray start --address=$RAY_HEAD_IP:6379
