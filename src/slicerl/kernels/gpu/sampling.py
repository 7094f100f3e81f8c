"""The GPU's set: sampling."""

from slicerl.kernels.gpu.paged_attention import attend_pages
from slicerl.kernels.kv_cache import KVCache
from slicerl.kernels.softmax import Partial
from slicerl.kernels.visits import TileQueries, Tour, VisitingSampling


class GpuSampling(VisitingSampling):
    def visit(self, q: TileQueries, cache: KVCache, tour: Tour) -> Partial:
        return attend_pages(q, cache, tour.visits, tour.tiling, interpret=self.interpret)
