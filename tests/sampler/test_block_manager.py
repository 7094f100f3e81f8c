from slicerl.sampler.block_manager import PagePool


def filled(pool, *contents, scope=""):
    pages = []
    pool.extend(pages, len(contents), scope)
    for page, tokens in zip(pages, contents, strict=True):
        page.tokens = tokens
    return pages


def test_whole_pages_are_shared_and_a_begun_one_is_copied():
    pool = PagePool(4, page_tokens=2)
    first, second, last = filled(pool, [1, 2], [3, 4], [5])
    for tokens, pages, partial, length in [
        ([1, 2, 3, 4], [first, second], None, 4),
        ([1, 2, 3], [first], second, 3),
        ([1, 2, 3, 4, 5, 6, 7], [first, second], last, 5),
        ([1, 2, 3, 9], [first], None, 2),
        ([3, 4], [], None, 0),
    ]:
        found = pool.find(tokens, "")
        assert (found.pages, found.partial, found.length) == (pages, partial, length)
    assert pool.find([1, 2], "other").length == 0


def test_sequences_that_began_alike_are_both_found_to_their_ends():
    pool = PagePool(4, page_tokens=2)
    one, other = filled(pool, [1, 2], [3, 4]), filled(pool, [1, 2], [5, 6])
    assert pool.find([1, 2, 3, 4], "").pages == one
    assert pool.find([1, 2, 5, 6], "").pages == other


def test_the_longest_unused_sequence_is_evicted_first_and_from_its_end():
    pool = PagePool(4, page_tokens=1)
    old, recent = filled(pool, [1], [2]), filled(pool, [3], [4])
    pool.free(old)
    pool.free(recent)
    filled(pool, [9])
    assert [pool.find(tokens, "").length for tokens in ([1, 2], [3, 4])] == [1, 2]
    assert (pool.available, pool.live_tokens) == (3, 1)


def test_pages_of_old_weights_are_not_found_and_are_evicted_before_any_others():
    pool = PagePool(2, page_tokens=1)
    stale = filled(pool, [1])
    pool.reset_prefix_cache()
    assert pool.find([1], "").length == 0
    pool.free(filled(pool, [2]))
    pool.free(stale)
    filled(pool, [3])
    assert pool.find([2], "").length == 1
