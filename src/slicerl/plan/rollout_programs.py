"""The sampler's programs, lowered for a TPU, and the arrays that it keeps."""

from slicerl.devices.mesh import AnyMesh, by_rows
from slicerl.kernels.choice import choose
from slicerl.plan.programs import Workload, device_bytes, lower, placed
from slicerl.sampler import programs as sampler
from slicerl.sampler.inputs import decode_state, page_copies, prefill_batch
from slicerl.sampler.sizes import SamplerSizes
from slicerl.worker.job import Job


def sampler_workload(job: Job, sizes: SamplerSizes, mesh: AnyMesh) -> Workload:
    kernels = choose(job.config.model.kernels, mesh, "tpu")
    programs = sampler.Programs(sampler.SamplerSpec.of(job, sizes), kernels)
    weights = programs.base | programs.published
    caches = placed(programs.new_caches.eval_shape(), programs.cache_sharding)
    batch = placed(prefill_batch([], sizes), by_rows(mesh))
    state = placed(decode_state([], sizes.widths[-1], sizes), by_rows(mesh))
    copies = placed(page_copies([], sizes), by_rows(mesh))
    lowered = {
        "decode": lower(programs.decode, weights, caches, state),
        "prefill": lower(programs.prefill, weights, caches, batch),
        "copy": lower(programs.copy_pages, caches, copies),
    }
    resident = {"weights": device_bytes(weights), "cache": device_bytes(caches)}
    return Workload(lowered, resident)
