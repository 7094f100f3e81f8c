"""Old names, until their importers have moved to `decoder`."""

from slicerl.model.decoder import Decoder, PolicyLogits

scanned = Decoder.forward
unrolled = Decoder.forward_cached

__all__ = ["PolicyLogits", "scanned", "unrolled"]
