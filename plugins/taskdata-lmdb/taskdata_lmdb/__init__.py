"""A folder in one LMDB file, which taskdata reads at `lmdb://`."""

from taskdata_lmdb.packing import pack

__all__ = ["pack"]
