"""Files on a disk or in a bucket. Other packages use only the names listed here."""

from slicerl.storage.access import count_on, granted
from slicerl.storage.files import (
    CONNECTIONS,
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
    stamps,
    sweep,
    write,
)

__all__ = [
    "CONNECTIONS",
    "StorageError",
    "absolute",
    "count_on",
    "exists",
    "granted",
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
