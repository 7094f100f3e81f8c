import pytest

from slicerl.types import Manifest, Version
from slicerl.weights.tensor_file import StorageFile
from tests import engines


@pytest.mark.parametrize("chips", [2, 4], ids=["whole heads", "copied heads"])
def test_a_sampler_reads_the_models_files_about_once(model, monkeypatch, chips):
    job = engines.make_job(model, {"sampling.tensor_parallel": chips})
    size = sum(tensor.nbytes for tensor in job.source.tensors().values())
    headers = dict(job.source.tensors())
    monkeypatch.setattr(type(job.source), "tensors", lambda _: headers)
    sizes = []
    read = StorageFile.read

    def counted(self, start, stop):
        sizes.append(stop - start)
        return read(self, start, stop)

    monkeypatch.setattr(StorageFile, "read", counted)
    engines.make_sampler(job, Manifest(Version(1, 0), chunks=()), devices=chips)
    assert size <= sum(sizes) <= 1.25 * size
