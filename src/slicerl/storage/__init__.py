"""Files on a disk or in a bucket."""

from slicerl.storage.clients import CONNECTIONS, is_local, locate
from slicerl.storage.files import (
    StorageError,
    absolute,
    exists,
    is_folder,
    names,
    probe,
    read,
    read_many,
    remove,
    size,
    stamps,
    sweep,
    write,
)

__all__ = [
    "CONNECTIONS",
    "StorageError",
    "absolute",
    "exists",
    "is_folder",
    "is_local",
    "locate",
    "names",
    "probe",
    "read",
    "read_many",
    "remove",
    "size",
    "stamps",
    "sweep",
    "write",
]
