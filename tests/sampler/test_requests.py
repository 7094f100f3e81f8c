import pickle

import numpy as np
import pytest

from slicerl.sampler.requests import PromptRoutingInterner, Reply, join_routing


def part(tokens, expert):
    return np.full((tokens, 2, 3), expert, np.uint8)


@pytest.mark.parametrize("routed_before", [0, 3, 6])
def test_a_token_that_a_later_turn_computed_again_keeps_its_first_entry(routed_before):
    first = Reply(0, routing=(part(4, 1), part(2, 2)))
    second = Reply(0, routing=(part(9 - routed_before, 3),), routed_before=routed_before)
    record = join_routing([first, second])
    assert record[0] is first.routing[0]
    assert np.concatenate(record)[:, 0, 0].tolist() == [1] * 4 + [2] * 2 + [3] * 3


def test_a_missing_record_is_an_error_and_a_dense_model_has_none():
    with pytest.raises(ValueError, match="routing of 2 tokens"):
        join_routing(
            [Reply(0, routing=(part(4, 1),)), Reply(0, routing=(part(1, 1),), routed_before=6)]
        )
    assert join_routing([Reply(0)]) is None


def test_a_groups_prompt_is_pickled_once_unless_it_was_routed_in_another_way():
    interner = PromptRoutingInterner()
    replies = [Reply(n, routing=(part(5000, n == 7), part(3, n))) for n in range(8)]
    for reply in replies:
        interner.intern(reply)
    assert len(pickle.dumps(replies)) < 2.1 * part(5000, 0).nbytes
    assert [reply.routing[0].max() for reply in replies] == [0] * 7 + [1]
