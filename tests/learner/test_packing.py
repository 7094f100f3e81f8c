import cProfile
import pstats

import numpy as np

from slicerl.learner.packing import pack
from tests import engines


def test_a_groups_prompt_is_packed_once_and_only_sampled_tokens_are_targets():
    # The padding id, 2, is also the stop id and a token of the prompt.
    replies = [[8, 2], [9, 9, 2]]
    datums = [engines.datum([5, 2, 7], reply, [-1.0] * len(reply), weight=0.5) for reply in replies]
    (packed,) = pack(datums, rows=1, lengths=[8, 64]).microbatches
    assert packed.tokens.tolist() == [[5, 2, 7, 8, 7, 9, 9, 0]]
    assert packed.positions.tolist() == [[0, 1, 2, 3, 2, 3, 4, 0]]
    assert packed.visible_until.tolist() == [[7, 7, 4, 4, 7, 7, 7, 8]]
    assert packed.source[0, :5].tolist() == [2, 3, 4, 5, 6]
    assert packed.target[0, :5].tolist() == [8, 2, 9, 9, 2]
    assert packed.weights.tolist() == [[0.5] * 5 + [0] * 3]


def test_every_trained_token_sees_exactly_its_own_past():
    random = np.random.RandomState(0)
    for _ in range(20):
        datums = []
        for group in range(6):
            asked = random.randint(100, size=random.randint(1, 20)).tolist()
            for length in random.randint(1, 30, random.randint(1, 6)):
                said = random.randint(100, size=length).tolist()
                datums.append(engines.datum(asked, said, [0.0] * length, group=group))
        random.shuffle(datums)
        packed = pack(datums, rows=2, lengths=[48, 64])
        assert sum(batch.weights.sum() for batch in packed.microbatches) == sum(
            datum.trained.sum() for datum in datums
        )
        for datum, place in zip(datums, packed.places, strict=True):
            batch = packed.microbatches[place.microbatch]
            row = batch._make(None if part is None else part[place.row] for part in batch)
            outputs = zip(row.source[place.span], row.target[place.span], strict=True)
            for index, (source, target) in zip(np.flatnonzero(datum.trained), outputs, strict=True):
                seen = np.flatnonzero(row.visible_until[: source + 1] > source)
                assert [*row.tokens[seen], target] == datum.tokens[: index + 1].tolist()
                assert row.positions[seen].tolist() == list(range(index))


def test_groups_of_over_half_a_row_are_split_to_fill_the_rows():
    datums = [
        engines.datum([1] * 32, [2] * 64, [0] * 64, group=group)
        for group in range(32)
        for _ in range(8)
    ]
    # Each group has 543 inputs. Kept whole, they would take 32 rows, and they fill 17.
    assert len(pack(datums, rows=1, lengths=[1024]).microbatches) <= 19


def test_a_length_between_the_round_ones_is_compiled_only_to_save_much_padding():
    def length_for(groups):
        datums = [engines.datum([1], [2] * 600, [0] * 600, group=n) for n in range(groups)]
        return pack(datums, rows=1, lengths=[608, 640]).microbatches[0].tokens.shape[1]

    assert length_for(1) == 640
    assert length_for(8) == 608


def test_ten_times_the_sequences_take_at_most_twelve_times_the_work():
    def calls_to_pack(count):
        lengths = np.random.RandomState(0).randint(1, 100, count)
        datums = [engines.datum([1], [2] * n, [0] * n, group=i // 4) for i, n in enumerate(lengths)]
        profile = cProfile.Profile()
        profile.runcall(pack, datums, rows=1, lengths=[128, 256])
        return pstats.Stats(profile).total_calls

    assert calls_to_pack(4000) <= 12 * calls_to_pack(400)
