"""Sources of batches for data layers."""

from netrun.data.feed import Bookmark, Feed, Loader
from netrun.data.hdf5 import open_hdf5
from netrun.data.idx_folder import IdxPair, IdxSet, find_idx_set
from netrun.data.images import open_data, open_image_data
from netrun.data.windows import open_windows

__all__ = [
    "Bookmark",
    "Feed",
    "IdxPair",
    "IdxSet",
    "Loader",
    "find_idx_set",
    "open_data",
    "open_hdf5",
    "open_image_data",
    "open_windows",
]
