"""Files on a disk or in a bucket."""

from slicerl.storage.files import (
    StorageError,
    absolute,
    exists,
    is_folder,
    is_local,
    locate,
    names,
    probe,
    read,
    read_many,
    remove,
    size,
    sweep,
    write,
)

__all__ = [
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
    "sweep",
    "write",
]
