"""Records of TPU hosts, as `ray.nodes()` gives them."""


def host(name, kind, worker=0, tpus=4, *, alive=True, id=None):
    labels = {
        "ray.io/tpu-slice-name": name,
        "ray.io/tpu-pod-type": kind,
        "ray.io/tpu-worker-id": str(worker),
    }
    return {
        "NodeID": id or f"{name}/{worker}",
        "Alive": alive,
        "Labels": labels,
        "Resources": {"TPU": float(tpus)},
    }


def whole(name, kind, hosts, tpus=4):
    return [host(name, kind, worker, tpus) for worker in range(hosts)]
