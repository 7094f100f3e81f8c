"""Old names, until their importers have moved to `decoder` and `layers`."""

from slicerl.model.decoder import Decoder
from slicerl.model.layers import Table, is_linear

__all__ = ["Decoder", "Table", "is_linear"]
