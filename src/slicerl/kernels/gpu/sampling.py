"""The GPU's set: sampling."""

from jaxtyping import Array

from slicerl.kernels.cpu.tiles import attend_tiles
from slicerl.kernels.interface import CacheQueries
from slicerl.kernels.kv_cache import KVCache
from slicerl.kernels.softmax import Partial
from slicerl.kernels.xla.sampling import XlaSampling


class GpuSampling(XlaSampling):
    def cached_attention(
        self, q: CacheQueries, cache: KVCache, lengths: Array, *, block: int, tile_rows: int
    ) -> Partial:
        return attend_tiles(q, cache, lengths, block=block, tile_rows=tile_rows)
