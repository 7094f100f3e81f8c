"""How a row is divided over the chips that share it."""

import dataclasses

import jax
import numpy as np
import pytest

from slicerl.learner.packing import empty_microbatch, pack
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from slicerl.learner.sequence_parallel import RowParts
from slicerl.learner.sizes import RowLayout
from tests import engines
from tests.reference.cases import prompt


def parts_of(count, block):
    return RowParts(count, block, engines.make_kernels("xla", 4).mesh)


def test_each_chip_gets_as_many_pairs_of_a_long_sequence_and_its_keys_come_back_in_order():
    parts = parts_of(4, 8)

    @jax.jit
    def dealt_and_joined():
        places = parts.token_indices(4, 128)
        return places, parts.gather_keys(places[..., None, None])

    places, joined = map(np.asarray, dealt_and_joined())
    assert (np.diff(places) > 0).all()
    assert len(set(places.sum(1))) == 1
    assert (joined.reshape(4, 128) == np.arange(128)).all()


def test_each_trained_token_is_listed_once_beside_its_input_however_full_the_row():
    parts = parts_of(2, 4)
    places = np.asarray(jax.jit(lambda: parts.token_indices(4, 48))())
    listed_in = jax.jit(parts.local_targets)
    random = np.random.RandomState(0)
    fullest = 0
    for _ in range(20):
        datums = []
        for group in range(4):
            asked = prompt(random.choice([1, 2, 9]))
            replies = random.randint(1, 13, 8)
            datums += [engines.datum(asked, prompt(n), [0] * n, group=group) for n in replies]
        for batch in pack(datums, 2, [48]).microbatches:
            source, real = (np.repeat(array, 2, 0) for array in (batch.source, batch.sequence > 0))
            listed = jax.device_get(listed_in(source, real))
            inputs = np.take_along_axis(places, listed.source, 1).reshape(2, 48)
            found = np.take_along_axis(inputs, listed.found_at[::2], 1)
            assert (found == batch.source)[real[::2]].all()
            assert listed.real.sum() == real[::2].sum()
            assert (np.diff(listed.real.astype(int)) <= 0).all()
            fullest = max(fullest, listed.real.sum(1).max())
    assert fullest == 24


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xla", "cpu", "tpu", "gpu"])
def test_four_chips_to_a_row_need_much_less_working_memory_each(model, name):
    spec = LearnerSpec.of(engines.make_job(model))
    deep = dataclasses.replace(spec.architecture, layers=spec.architecture.layers[:1] * 48)
    spec = dataclasses.replace(spec, architecture=deep, longest_sequence=8192)

    def working_bytes(sharing):
        programs = LearnerPrograms(spec, engines.make_kernels(name, 4), RowLayout(sharing))
        batch = programs.cut(empty_microbatch(4 // sharing, 8192))
        lowered = programs.accumulate.lower(programs.trained, programs.trained, {}, batch)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # It is more than a quarter, since one layer's keys and a chunk's logits are not divided.
    assert working_bytes(4) < 0.4 * working_bytes(1)
