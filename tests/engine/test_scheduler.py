from hypothesis import given
from hypothesis import strategies as st

from tvc.engine.pages import PAGE_TOKENS, PagePool, pages_for
from tvc.engine.scheduler import Scheduler, Sequence

# Prompts are runs of few letters, so that prefixes are often shared.
prompts = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 7, 16, 33])), min_size=1, max_size=4).map(
    lambda runs: [letter for letter, length in runs for _ in range(length)]
)
requests = st.lists(st.tuples(prompts, st.integers(1, 40), st.integers(0, 30)), min_size=1, max_size=10)
drafts = st.lists(st.integers(0, 1), max_size=20)


@given(requests, st.integers(0, 12), st.integers(1, 6), st.integers(6, 64), st.integers(0, 5), drafts)
def test_every_token_sees_exactly_its_own_prefix(
    requests, spare_pages, max_batch, step_tokens, idle_allowance, proposal
):
    """A simulated cache stores in each slot the whole prefix that produced it."""
    pool = PagePool(max(pages_for(len(prompt) + more) for prompt, more, _ in requests) + spare_pages, idle_allowance)
    scheduler, cache, wanted = Scheduler(pool, max_batch, step_tokens), {}, {}

    def slot(sequence, index):
        return sequence.pages[index // PAGE_TOKENS], index % PAGE_TOKENS

    for step in range(2000):
        for prompt, more, arrival in requests:
            if arrival == step:
                scheduler.add(sequence := Sequence(prompt))
                wanted[sequence] = len(prompt) + more
        if step > 30 and not wanted:
            break
        chunks = scheduler.schedule()
        assert bool(chunks) == bool(wanted)
        assert len(chunks) <= max_batch
        assert sum(stop - start for _, start, stop in chunks) <= step_tokens
        copies = scheduler.copies
        cache |= {(to, at): cache.get((source, at)) for source, to in copies for at in range(PAGE_TOKENS)}
        guessed = {}
        for sequence, start, stop in chunks:
            room = scheduler.room_ahead(sequence, len(proposal)) if stop == len(sequence.content_ids) else 0
            guessed[sequence] = keys = [*sequence.content_ids[:stop], *proposal[:room]]
            cache.update({slot(sequence, index): keys[: index + 1] for index in range(start, len(keys))})
        for sequence, _, stop in chunks:
            keys = guessed[sequence]
            assert all(cache[slot(sequence, index)] == keys[: index + 1] for index in range(len(keys)))
            while stop == len(sequence.content_ids):
                sequence.content_ids.append(sum(sequence.content_ids) % 2)
                if len(sequence.content_ids) == wanted[sequence]:
                    scheduler.remove(sequence)
                    del wanted[sequence]
                elif keys[stop : stop + 1] == [sequence.content_ids[-1]]:
                    scheduler.confirm(sequence)
                    stop += 1
            scheduler.trim(sequence)
            assert len(sequence.pages) <= pages_for(len(sequence.content_ids))
    assert not wanted
    assert pool.available == pool.size


@given(st.integers(1, 70), st.data())
def test_a_branch_computes_only_what_is_new(length, data):
    scheduler, kept = Scheduler(PagePool(20, 20), 4, 512), data.draw(st.integers(0, length))
    scheduler.add(trunk := Sequence(range(length)))
    scheduler.schedule()
    scheduler.remove(trunk)
    scheduler.add(branch := Sequence([*range(kept), 99, 98]))
    assert scheduler.schedule() == [(branch, kept, kept + 2)]


def test_a_long_run_does_not_touch_the_whole_pool():
    pool = PagePool(10_000, idle_allowance=20)
    scheduler = Scheduler(pool, 1, 512)
    for key in range(500):
        scheduler.add(sequence := Sequence([key] * 100))
        scheduler.schedule()
        scheduler.remove(sequence)
    assert pool.touched <= 20 + 2 * pages_for(100)
