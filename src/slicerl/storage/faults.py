"""Classifies an error from a disk or a bucket as transient, the user's mistake, or permanent.

No library does this. fsspec has no common errors, and each client's own test of what to retry
(gcsfs.retry, botocore.retries) covers neither the other client, nor a disk, nor a user's mistake.
The clients are slow to import, so their errors are recognised by class name.
"""

import errno

import fsspec

from slicerl.errors import InputError
from slicerl.storage.access import bucket_of

_DEFINITE_ERRORS = (
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
)
_BAD_PATH = (errno.ENAMETOOLONG, errno.ELOOP)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_PERMANENT_REMEDIES = {
    errno.EFBIG: "Raise the limit on file size, or use another disk.",
    errno.EROFS: "Use a disk that you may write to.",
    errno.ENOTSUP: "Use a disk that has hard links, or a bucket by its URL.",
}
_TRANSIENT_STATUSES = (408, 409, 429)
_NETWORK_ERRORS = {
    "aiohttp.ClientError",
    "botocore.ConnectionError",
    "botocore.HTTPClientError",
    "botocore.IncompleteReadError",
    "botocore.ResponseParserError",
    "gcsfs.ChecksumError",
    "google.TransportError",
}
_BAD_SETUP = {"botocore.BotoCoreError", "gcsfs.NonRetryableError", "google.GoogleAuthError"}
_S3_ACCESS = (
    "Give every host credentials that may use the bucket: AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY, or a role."
)
_GCS_ACCESS = (
    "Run `gcloud auth application-default login`, or on a cluster give each node's service "
    "account the role Storage Object Admin on the bucket."
)
_ACCESS_REMEDIES = {"s3": _S3_ACCESS, "s3a": _S3_ACCESS, "gs": _GCS_ACCESS, "gcs": _GCS_ACCESS}
_STALE_CREDENTIALS = "refreshed credentials are still expired"
_GCS_BAD_REQUEST = ("Bad Request", "Bucket is requester pays")


def http_status(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error, or None if its client kept none."""
    classes = _class_names(error)
    if response := _s3_response(error):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if "gcsfs.HttpError" in classes:
        return int(getattr(error, "code", None) or 500)
    if "aiohttp.ClientResponseError" in classes:
        return getattr(error, "status", None)
    # For these responses gcsfs raises a built-in error, and keeps only the status text.
    if type(error) is OSError and str(error).startswith("Forbidden"):
        return 403
    if type(error) is ValueError and str(error).startswith(_GCS_BAD_REQUEST):
        return 400
    return None


def is_missing_bucket(error: BaseException) -> bool:
    """Whether the bucket does not exist. Only S3 tells that apart from a missing file."""
    return _s3_response(error).get("Error", {}).get("Code") == "NoSuchBucket"


def is_transient(error: BaseException) -> bool:
    """Whether the operation may succeed if it is tried again."""
    if code := http_status(error):
        # S3 can also report an idle upload with 400, and a failed one with 200.
        is_late = isinstance(error, TimeoutError) or code == 200
        return is_late or code in _TRANSIENT_STATUSES or (code >= 500 and code != 501)
    if isinstance(error, OSError):
        return not isinstance(error, _DEFINITE_ERRORS) and error.errno not in (
            *_BAD_PATH,
            *_PERMANENT_REMEDIES,
        )
    return bool(_class_names(error) & _NETWORK_ERRORS)


def is_refusal(error: BaseException | None) -> bool:
    """Whether a bucket refused the request, or its client could not get credentials.

    That includes status 400, which both S3 and gcsfs give for a token that has expired.
    """
    if error is None:
        return False
    classes = _class_names(error)
    if "botocore.ParamValidationError" in classes:
        return False
    return (
        http_status(error) in (400, 401, 403)
        or isinstance(error, PermissionError)
        or (bool(classes & _BAD_SETUP) and not is_transient(error))
        or (type(error) is RuntimeError and _STALE_CREDENTIALS in str(error))
        or is_refusal(error.__cause__)
    )


def access_remedy(url: str) -> str:
    return _ACCESS_REMEDIES.get(fsspec.utils.get_protocol(url), "Check your access.")


def as_input_error(verb: str, url: str, error: BaseException) -> InputError | None:
    """Returns an InputError if a bucket refused the request or its client is set up wrongly."""
    protocol = fsspec.utils.get_protocol(url)
    if protocol in ("file", "local") or is_transient(error):
        return None
    bucket = bucket_of(url)
    if is_missing_bucket(error) or (verb == "write" and isinstance(error, FileNotFoundError)):
        return InputError(f"The bucket {bucket} does not exist.", "Create it, or correct its name.")
    if isinstance(error, FileNotFoundError | FileExistsError):
        return None
    cause = f"Cannot {verb} {url}: {reason(error)}."
    classes = _class_names(error)
    is_denied = http_status(error) in (401, 403) or isinstance(error, PermissionError)
    if is_denied or (classes & _BAD_SETUP and "botocore.ParamValidationError" not in classes):
        return InputError(cause, access_remedy(url))
    if http_status(error) or classes & _BAD_SETUP:
        return InputError(cause, f"Check the name and the settings of {bucket}.")
    return None


def remedy(error: BaseException) -> str | None:
    """Returns what to do about a failing file system, or None if the caller handles the error."""
    number = getattr(error, "errno", None)
    if number in _DISK_FULL:
        return "Free some space, then run the same command again."
    if is_transient(error):
        return "Once it works again, run the same command again."
    return _PERMANENT_REMEDIES.get(number) if number else None


def reason(error: BaseException | None) -> str:
    """Returns the error's message as one line, with no full stop."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split()).rstrip(".")


def _class_names(error: BaseException) -> set[str]:
    """Returns the names of the error's classes, as in "botocore.ClientError"."""
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__}


def _s3_response(error: BaseException) -> dict:
    """Returns S3's response, if any. s3fs raises built-in errors with botocore's as the cause."""
    for candidate in (error, error.__cause__):
        if candidate and "botocore.ClientError" in _class_names(candidate):
            return getattr(candidate, "response", {})
    return {}
