import pytest

from slicerl.selftest import records, startup


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Makes the self-test due on a CPU, and returns the folder of its records."""
    monkeypatch.setattr(startup, "is_due", lambda _: True)
    monkeypatch.setattr(records, "cache_folders", lambda: [str(tmp_path / "cache")])
    return tmp_path / "cache"
