"""Remembers which buckets have let this run in.

A bucket that refuses from the start shows a mistake of the user's. One that refuses later has most
likely met a token that could not be refreshed, which passes.
"""

from collections.abc import Iterable

import fsspec

_NO_BUCKETS = ("file", "local", "http", "https")

type Access = tuple[str, bool]
"""A bucket's URL, and whether it is written to."""

GRANTED: set[Access] = set()


def bucket_of(url: str) -> str:
    return "/".join(url.split("/")[:3])


def is_bucket(url: str) -> bool:
    return fsspec.utils.get_protocol(url) not in _NO_BUCKETS


def needed_to(verb: str, url: str) -> Access:
    return bucket_of(url), verb in ("write", "remove")


def granted() -> frozenset[Access]:
    """Returns the access that has worked so far."""
    return frozenset(GRANTED)


def count_on(access: Iterable[Access]) -> None:
    """Notes access that has worked, here or in another process of the run. Writers may read."""
    for bucket, writes in access:
        GRANTED.update([(bucket, writes), (bucket, False)])
