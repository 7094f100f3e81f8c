import gzip
import json
from dataclasses import astuple

import numpy as np
import pytest

from slicerl.cluster import buffer
from slicerl.rundir import history
from slicerl.types import Episode, Group, Problem, Ticket, Trace

RAYS_LIMIT = 100 * 1024
TICKET = Ticket("train", 0, 0, Problem("p", []))


def episodes_of(tokens):
    random = np.random.default_rng(0)
    of_prompt = random.integers(0, 64, (5, 2, 2), np.uint8)

    def trace():
        ids, versions = random.integers(0, 150_000, (2, tokens), np.int32)
        sampled = random.random(tokens) < 0.5
        return Trace(ids, sampled, -random.random(tokens, np.float32), versions, (of_prompt,))

    messages = [{"role": "assistant", "content": "é" * tokens}]
    return tuple(
        Episode(n, tuple(trace() for _ in range(n % 3)), messages, "stop", n, {"part": 1})
        for n in range(16)
    )


@pytest.mark.parametrize("tokens", [1, 2048, 40_000])
def test_episodes_come_out_of_the_buffer_as_they_went_in(tokens):
    episodes = episodes_of(tokens)
    found = buffer.deserialize_group(
        buffer.attach_episodes(Group(TICKET, (), 1.5), buffer.serialize_episodes(episodes))
    )
    np.testing.assert_equal(astuple(found), astuple(Group(TICKET, episodes, 1.5)))
    one, other = found.episodes[2].traces
    arrays = one.tokens, one.sampled, one.logprobs, one.versions
    assert [array.dtype for array in arrays] == [np.int32, bool, np.float32, np.int32]
    assert one.routing[0] is other.routing[0]


def test_transcripts_are_the_same_if_a_worker_has_compressed_some_traces(tmp_path):
    plain = Group(TICKET, episodes_of(3000)[:3] + episodes_of(5)[3:6])
    plain.episodes[1].traces[0].logprobs[7] = -np.inf
    sent = buffer._with_traces(plain, buffer._compressed_if_long)
    arrived = buffer.deserialize_group(
        buffer.attach_episodes(sent, buffer.serialize_episodes(sent.episodes))
    )
    assert sum(bool(trace.compressed) for one in arrived.episodes for trace in one.traces) == 3
    files = tmp_path / "plain.json.gz", tmp_path / "compressed.json.gz"
    for file, group in zip(files, (plain, arrived), strict=True):
        history.write_sequences(str(file), 0, [group])
    one, other = (json.loads(gzip.decompress(file.read_bytes())) for file in files)
    assert one == other
    first, *_ = history.readable_sequences(str(files[1]))
    assert first["tokens"] == plain.episodes[1].traces[0].tokens.tolist()
    assert first["logprobs"][7] is None


def test_a_group_of_long_episodes_travels_with_its_call():
    sizes = [len(frame) for frame in buffer.serialize_episodes(episodes_of(2048))]
    assert max(sizes) < RAYS_LIMIT < sum(sizes)


def test_a_group_that_was_given_up_has_nothing_to_open():
    assert buffer.deserialize_group(Group(TICKET, ())) == Group(TICKET, ())
