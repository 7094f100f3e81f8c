"""What an error from a disk or a bucket means: try again, tell the user, or give up.

No library does this. fsspec has no common errors, and each client's own test of what to retry
(gcsfs.retry, botocore.retries) knows neither the other client, nor a disk, nor a user's mistake.
The clients are slow to import, so their errors are known by name.
"""

import errno

import fsspec

from slicerl.errors import InputError

_ANSWERS = (
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
)
_BAD_PATH = (errno.ENAMETOOLONG, errno.ELOOP)
_FULL = (errno.ENOSPC, errno.EDQUOT)
_LASTING = {
    errno.EFBIG: "Raise the limit on file size, or use another disk.",
    errno.EROFS: "Use a disk that you may write to.",
    errno.ENOTSUP: "Use a disk that has hard links, or a bucket by its URL.",
}
_PASSING_STATUSES = (408, 409, 429)
_NETWORK_FAULTS = {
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
_ACCESS = {"s3": _S3_ACCESS, "s3a": _S3_ACCESS, "gs": _GCS_ACCESS, "gcs": _GCS_ACCESS}
_GCS_BAD_REQUEST = ("Bad Request", "Bucket is requester pays")


def status(error: BaseException) -> int | None:
    """The HTTP status behind an error, as far as its client kept it."""
    kinds = _kinds(error)
    if answer := _s3_answer(error):
        return answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if "gcsfs.HttpError" in kinds:
        return int(getattr(error, "code", None) or 500)
    if "aiohttp.ClientResponseError" in kinds:
        return getattr(error, "status", None)
    # gcsfs keeps nothing of these answers but a word.
    if type(error) is OSError and str(error).startswith("Forbidden"):
        return 403
    if type(error) is ValueError and str(error).startswith(_GCS_BAD_REQUEST):
        return 400
    return None


def lacks_bucket(error: BaseException) -> bool:
    """Only S3 tells a missing bucket from a missing file."""
    return _s3_answer(error).get("Error", {}).get("Code") == "NoSuchBucket"


def may_pass(error: BaseException) -> bool:
    if code := status(error):
        # S3 can also report an idle upload with 400, and a failed one with 200.
        is_late = isinstance(error, TimeoutError) or code == 200
        return is_late or code in _PASSING_STATUSES or (code >= 500 and code != 501)
    if isinstance(error, OSError):
        return not isinstance(error, _ANSWERS) and error.errno not in (*_BAD_PATH, *_LASTING)
    return bool(_kinds(error) & _NETWORK_FAULTS)


def refusal(verb: str, url: str, error: BaseException) -> InputError | None:
    """The user's mistake, if a server turned the request down or its client could not make one."""
    protocol = fsspec.utils.get_protocol(url)
    if protocol in ("file", "local") or may_pass(error):
        return None
    bucket = "/".join(url.split("/")[:3])
    if lacks_bucket(error) or (verb == "write" and isinstance(error, FileNotFoundError)):
        return InputError(f"The bucket {bucket} does not exist.", "Create it, or correct its name.")
    if isinstance(error, FileNotFoundError | FileExistsError):
        return None
    cause = f"Cannot {verb} {url}: {reason(error)}."
    kinds = _kinds(error)
    is_denied = status(error) in (401, 403) or isinstance(error, PermissionError)
    if is_denied or (kinds & _BAD_SETUP and "botocore.ParamValidationError" not in kinds):
        return InputError(cause, _ACCESS.get(protocol, "Check your access."))
    if status(error) or kinds & _BAD_SETUP:
        return InputError(cause, f"Check the name and the settings of {bucket}.")
    return None


def advice(error: BaseException) -> str | None:
    """What to do about a fault of the file system. None for an error that is the caller's."""
    number = getattr(error, "errno", None)
    if number in _FULL:
        return "Free some space, then run the same command again."
    if may_pass(error):
        return "Once it works again, run the same command again."
    return _LASTING.get(number) if number else None


def reason(error: BaseException | None) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split()).rstrip(".")


def _kinds(error: BaseException) -> set[str]:
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__}


def _s3_answer(error: BaseException) -> dict:
    """s3fs raises Python's own errors, with botocore's as the cause."""
    for candidate in (error, error.__cause__):
        if candidate and "botocore.ClientError" in _kinds(candidate):
            return getattr(candidate, "response", {})
    return {}
