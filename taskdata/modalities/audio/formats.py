"""Which files are sound."""

from taskdata.modalities.audio.decoding import EXTENSIONS

__all__ = ["EXTENSIONS"]
