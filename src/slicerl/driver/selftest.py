"""`slicerl selftest`: checks, times and tunes the kernels on this host, or on the named slices."""

import importlib.metadata
import json
import logging
import tempfile
from pathlib import Path

from slicerl.cluster.connection import connect
from slicerl.concurrency import run_blocking
from slicerl.config import settings
from slicerl.devices.backend import local_platform, start_devices
from slicerl.driver.experiment import Experiment
from slicerl.monitor.progress import showing_logs
from slicerl.preflight.check import job_from_config_json
from slicerl.redaction import redacted
from slicerl.rundir.records import Record
from slicerl.worker.job import Job

log = logging.getLogger(__name__)


def self_test(experiment: Experiment) -> Record:
    """Returns the record that `--json` prints."""
    with showing_logs():
        job = _job(experiment)
        if not job.config.cluster.learner_slice:
            return _result(_on_this_host(job), None)
        with connect(job.config):
            from slicerl.cluster.selftest import examine_slices

            return _result(*run_blocking(examine_slices(job)))


def _job(experiment: Experiment) -> Job:
    """Returns the experiment's job. If it names no model, it gets one that has every kernel."""
    values = experiment.values
    if values.get("model.name"):
        return job_from_config_json(values, experiment.env)
    is_small = local_platform(str(values.get("cluster.platform", "auto"))) == "cpu"
    is_small &= not values.get("cluster.learner_slice") or values.get("cluster.platform") == "cpu"
    head, tokens = (16, 64) if is_small else (128, 1024)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_made_up_model(head)))
        lengths = {"sampling.max_prompt_tokens": tokens, "sampling.max_new_tokens": 3 * tokens}
        given: settings.Flat = {**lengths, **values, "model.name": folder}
        return job_from_config_json(given, experiment.env)


def _made_up_model(head: int) -> Record:
    """Returns the config.json of two layers with experts: the delta rule's, and attention's."""
    return {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "vocab_size": 256 * head,
        "hidden_size": 16 * head,
        "max_position_embeddings": 2**20,
        "num_attention_heads": head // 4,
        "num_key_value_heads": head // 16,
        "head_dim": head,
        "linear_num_key_heads": head // 8,
        "linear_num_value_heads": head // 4,
        "linear_key_head_dim": head,
        "linear_value_head_dim": head,
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 6 * head,
        "shared_expert_intermediate_size": 6 * head,
    }


def _on_this_host(job: Job) -> list[list[Record]]:
    devices = start_devices(job.config.cluster.platform)
    from slicerl.cluster.bench import Bench
    from slicerl.devices.mesh import describe
    from slicerl.learner.budget import divide

    budget = divide(job, describe(devices))
    log.info("Compiling and testing the kernels on %s.", devices[0].device_kind)
    return [
        [Bench(job, "learner", devices, budget.learner).examine()],
        [Bench(job, "sampler", devices, budget.sampler).examine()],
    ]


def _result(by_worker: list[list[Record]], transfer_rate: float | None) -> Record:
    """Joins the hosts' findings. A case shows the first host that failed it, or else the first."""
    workers, kernels, problems = [], [], []
    for hosts in by_worker:
        for cases in zip(*(host.pop("kernels") for host in hosts), strict=True):
            case, host = min(zip(cases, hosts, strict=True), key=lambda pair: pair[0]["ok"])
            kernels.append(case)
            if not case["ok"]:
                who = host.get("who", "this host")
                problems.append(
                    f"On {who}, the kernel {case['name']} {case['problem']}, for {case['sizes']}."
                )
        worker = {key: hosts[0][key] for key in hosts[0] if key not in ("who", "storage_problem")}
        if "storage_problem" in hosts[0]:
            cut_off = [host for host in hosts if host["storage_problem"]]
            worker["hosts_with_storage"] = len(hosts) - len(cut_off)
            for host in cut_off:
                problems.append(f"run_dir is of no use to {host['who']}: {host['storage_problem']}")
        workers.append(worker | {"hosts": len(hosts)})
    versions = {name: importlib.metadata.version(name) for name in ("slicerl", "jax", "jaxlib")}
    result = {
        "ok": not problems,
        "kernels": kernels,
        "problems": problems,
        "workers": workers,
        "transfer_bytes_per_second": transfer_rate,
        "versions": versions | {"runtime": workers[0]["runtime"]},
    }
    return redacted(result)
