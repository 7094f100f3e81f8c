import json
import logging
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from slicerl import storage
from slicerl.errors import InputError
from slicerl.rundir.claim import Claim
from tests import s3


@pytest.fixture(scope="module")
def server():
    with s3.serving() as bucket:
        yield bucket


@pytest.fixture
def bucket(server):
    yield server
    server.fail(None, 0)


@pytest.fixture
def new_client():
    s3.forget_clients()
    yield
    s3.forget_clients()


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    return (
        str(tmp_path)
        if request.param == "disk"
        else f"{request.getfixturevalue('bucket').url}/{tmp_path.name}"
    )


@pytest.fixture
def no_retry(caplog):
    yield
    assert "Trying again" not in "".join(
        record.getMessage() for record in caplog.get_records("call")
    )


def python(code, *arguments, before=()):
    command = [*before, sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_files_are_written_listed_read_and_removed(folder):
    storage.write(f"{folder}/a/one", b"ab", memoryview(b"cd"))
    storage.write(f"{folder}/a/deep/two", b"old")
    storage.write(f"{folder}/a/deep/two", b"new")
    storage.write(f"{folder}/ab", b"")
    assert storage.names(f"{folder}/a") == ["deep", "one"]
    assert storage.read_many(f"{folder}/a", ["one", "deep/two"]) == [b"abcd", b"new"]
    assert storage.size(f"{folder}/a/one") == 4
    assert storage.is_folder(f"{folder}/a") and not storage.is_folder(f"{folder}/ab")

    storage.remove(f"{folder}/a/one")
    assert storage.names(f"{folder}/a") == ["deep"]
    storage.remove(f"{folder}/a")
    storage.remove(f"{folder}/a")
    assert storage.names(folder) == ["ab"]
    assert storage.names(f"{folder}/a") == [] and not storage.exists(f"{folder}/a")
    with pytest.raises(FileNotFoundError):
        storage.read(f"{folder}/a/one")


SPANS = [(0, 8), (2, 5), (None, 3), (7, None), (0, 0), (4, 4), (8, 20), (10, 12), (30, 40)]


@pytest.mark.usefixtures("no_retry")
def test_a_range_reads_like_a_slice(folder):
    for data in (b"0123456789", b""):
        storage.write(f"{folder}/file", data)
        for span in SPANS:
            assert storage.read(f"{folder}/file", *span) == data[slice(*span)], span


def test_a_path_is_never_a_pattern(folder):
    for run in ("lr[12]", "lr1"):
        storage.write(f"{folder}/{run}/steps/file", run.encode())
    assert storage.read_many(f"{folder}/lr[12]/steps", ["file"]) == [b"lr[12]"]
    storage.remove(f"{folder}/lr[12]/steps")
    assert not storage.exists(f"{folder}/lr[12]/steps/file")
    assert storage.read(f"{folder}/lr1/steps/file") == b"lr1"


def test_an_exclusive_write_replaces_nothing(folder):
    storage.write(f"{folder}/claim", b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        storage.write(f"{folder}/claim", b"second", exclusive=True)
    assert storage.read(f"{folder}/claim") == b"first"


def test_one_of_many_exclusive_writers_wins(tmp_path):
    def wins(number):
        try:
            storage.write(f"{tmp_path}/claim", bytes([number]), exclusive=True)
        except FileExistsError:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(wins, range(8)))
    assert outcomes.count(True) == 1
    assert storage.read(f"{tmp_path}/claim") == bytes([outcomes.index(True)])


def test_any_failed_precondition_means_that_the_file_exists(bucket):
    bucket.fail((412, "PreconditionFailed"), 1)
    with pytest.raises(FileExistsError):
        storage.write(f"{bucket.url}/claim", b"", exclusive=True)


def test_a_claim_is_won_although_the_answer_was_lost(bucket):
    lost = ["lose"]
    bucket.fault = lambda method, path: lost.pop() if lost and method == "PUT" else None
    with Claim(f"{bucket.url}/claimed") as claim:
        assert claim.incarnation == 1 and not lost


@pytest.mark.parametrize(
    "fault", ["drop", (503, "SlowDown"), (500, "InternalError"), (400, "RequestTimeout")]
)
def test_a_server_that_is_away_for_a_moment_is_waited_for(bucket, fault, caplog):
    left = bucket.fail(fault, 2)
    storage.write(f"{bucket.url}/away/file", b"data")
    assert not left and storage.read(f"{bucket.url}/away/file") == b"data"
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


@pytest.mark.slow
def test_a_file_that_is_uploaded_in_parts_outlives_the_loss_of_one(bucket):
    data, faults = os.urandom(2**20) * 101, ["drop", None]
    bucket.fault = lambda method, path: faults.pop() if faults and method == "PUT" else None
    storage.write(f"{bucket.url}/large", data)
    assert not faults and storage.read(f"{bucket.url}/large") == data


def test_a_server_that_is_away_is_not_taken_for_an_empty_one(bucket):
    folder = f"{bucket.url}/full"
    storage.write(f"{folder}/file", b"data")
    for operation, expected in [
        (lambda: storage.names(folder), ["file"]),
        (lambda: storage.exists(f"{folder}/file"), True),
        (lambda: storage.is_folder(folder), True),
        (lambda: storage.read_many(folder, ["file"]), [b"data"]),
        (lambda: storage.remove(folder) or storage.names(folder), []),
    ]:
        left = bucket.fail((503, "ServiceUnavailable"), 1)
        assert operation() == expected and not left


def test_a_server_that_stays_away_is_reported_and_keeps_the_old_file(bucket, monkeypatch):
    monkeypatch.setattr(storage.files, "RETRY_SECONDS", 0.05)
    storage.write(f"{bucket.url}/kept", b"old")
    bucket.fail("drop", 100)
    with pytest.raises(
        storage.StorageError,
        match=f"^Cannot write {bucket.url}/kept: .*run the same command again.$",
    ):
        storage.write(f"{bucket.url}/kept", b"new")
    bucket.fail(None, 0)
    assert storage.read(f"{bucket.url}/kept") == b"old"


OPERATIONS = [
    storage.read,
    storage.names,
    storage.probe,
    storage.size,
    lambda url: storage.write(url, b""),
]


@pytest.mark.usefixtures("bucket", "no_retry")
def test_a_missing_bucket_is_the_users_mistake():
    for operation in OPERATIONS:
        with pytest.raises(InputError, match="The bucket s3://no-such-bucket does not exist"):
            operation("s3://no-such-bucket/run")
    with pytest.raises(InputError, match="Invalid bucket name"):
        storage.read("s3://my bucket/run")


@pytest.mark.usefixtures("no_retry", "new_client")
@pytest.mark.parametrize("key", [None, "wrong"])
def test_missing_or_wrong_credentials_are_the_users_mistake(bucket, monkeypatch, key):
    if key:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
    else:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    for operation in [*OPERATIONS, storage.exists, storage.remove]:
        with pytest.raises(InputError) as caught:
            operation(f"{bucket.url}/run")
        assert "AWS_ACCESS_KEY_ID" in caught.value.remedy


class GoogleAnswers(MemoryFileSystem):
    """Raises what gcsfs makes of each status. gcsfs itself would ask the network who it is."""

    protocol = "answers"
    statuses = iter(())

    def pipe_file(self, path, value, **_):
        from gcsfs.retry import validate_response

        status, message = next(self.statuses)
        validate_response(status, json.dumps({"error": {"code": status, "message": message}}), path)


@pytest.mark.usefixtures("new_client")
@pytest.mark.parametrize(
    ("status", "message", "outcome"),
    [
        (401, "Anonymous caller does not have storage.objects.create access", InputError),
        (403, "Provided scope(s) are not authorized", InputError),
        (400, "The bucket name is invalid", InputError),
        (404, "The specified bucket does not exist", InputError),
        (412, "A precondition did not hold", FileExistsError),
        (429, "Too many changes to one object", None),
        (502, "Bad gateway", None),
        (503, "Backend error", None),
    ],
)
def test_the_errors_of_gcsfs_are_understood(status, message, outcome, monkeypatch):
    fsspec.register_implementation("answers", GoogleAnswers, clobber=True)
    monkeypatch.setattr(GoogleAnswers, "statuses", statuses := iter([(status, message), (200, "")]))
    if outcome:
        with pytest.raises(outcome):
            storage.write("answers://bucket/file", b"")
    else:
        storage.write("answers://bucket/file", b"")
    assert len(list(statuses)) == bool(outcome)


def test_a_file_over_the_size_limit_is_reported_and_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    code = """
        import resource, sys
        from slicerl import cli
        from slicerl import storage
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        cli.with_exit_status(lambda: storage.write(sys.argv[1], bytes(2000)))
    """
    result = python(code, tmp_path / "file")
    assert result.returncode == 1
    assert result.stderr.startswith(
        f"slicerl: Cannot write {tmp_path}/file: File too large. Raise the limit"
    )
    assert os.listdir(tmp_path) == ["file"] and (tmp_path / "file").read_bytes() == b"old"


def test_a_full_disk_is_reported_or_waited_for(tmp_path):
    small_disk = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64k tmpfs "$0" && exec "$@"',
        str(tmp_path),
    ]
    if sys.platform != "linux" or python("", before=small_disk).returncode:
        pytest.skip("this machine lets no user mount a tmpfs")
    code = """
        import logging, os, sys
        from slicerl import storage
        os.chdir(sys.argv[1])
        storage.write("file", b"old")
        storage.write("ballast", bytes(40_000))
        storage.files.RETRY_SECONDS = 0.2
        try:
            storage.write("file", bytes(40_000))
        except storage.StorageError as error:
            print(error, sorted(os.listdir()), storage.read("file"), sep="\\n")
        storage.files.RETRY_SECONDS = 60
        storage.files.log.addFilter(lambda warning: os.remove("ballast"))
        storage.write("file", bytes(40_000))
        print(storage.size("file"))
    """
    assert python(code, tmp_path, before=small_disk).stdout.splitlines() == [
        "Cannot write file: No space left on device. "
        "Free some space, then run the same command again.",
        "['ballast', 'file']",
        "b'old'",
        "40000",
    ]


def test_a_killed_writer_leaves_nothing_that_is_seen_or_stays(tmp_path):
    storage.write(f"{tmp_path}/steps/file", b"old")
    code = """
        import os, signal, sys
        from slicerl import storage
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        storage.write(sys.argv[1], b"new")
    """
    assert python(code, tmp_path / "steps/file").returncode == -signal.SIGKILL
    assert len(os.listdir(tmp_path / "steps")) == 2
    assert (
        storage.names(f"{tmp_path}/steps") == ["file"]
        and storage.read(f"{tmp_path}/steps/file") == b"old"
    )
    with Claim(str(tmp_path)):
        assert os.listdir(tmp_path / "steps") == ["file"]


def test_a_sweep_does_not_fail_a_live_writer(tmp_path, monkeypatch):
    sweeps = [lambda: storage.sweep(str(tmp_path))]
    monkeypatch.setattr(os, "fsync", lambda _: sweeps and sweeps.pop()())
    storage.write(f"{tmp_path}/file", b"data")
    assert not sweeps and storage.read(f"{tmp_path}/file") == b"data"
