"""Choosing the tokens of the next forward pass. It touches no tensors."""

import hashlib
import sys
from array import array
from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from tvc.engine.pages import PAGE_TOKENS, PagePool, pages_for

_HASH_BYTES = 16


class Sequence:
    """Prefill and decoding are one thing here: `cached` catching up with `len(content_ids)`."""

    def __init__(self, content_ids: Iterable[int]) -> None:
        self.content_ids = array("q", content_ids)  # a text token's id; for an image cell, a hash of what it shows
        self.cached = 0
        self.outputs = 1  # tokens at the end whose output is wanted, so that the cache cannot stand in for them
        self.bidirectional: list[range] = []  # of tokens that see one another, so that a pass must not end inside one
        self.shares_pages = True
        self.pages = array("i")
        self._hashes = [bytes(_HASH_BYTES)]  # of all the tokens before each page

    def page_key(self, page: int, stop: int = sys.maxsize) -> bytes:
        """Identifies all tokens up to the end of the sequence's `page`-th page, or up to `stop` within it."""
        while len(self._hashes) <= page:
            before = self.page_key(len(self._hashes) - 1)
            self._hashes.append(hashlib.blake2b(before, digest_size=_HASH_BYTES).digest())
        start = page * PAGE_TOKENS
        return self._hashes[page] + self.content_ids[start : min(start + PAGE_TOKENS, stop)].tobytes()


def _tokens_in_common(key: bytes, other: bytes) -> int:
    if key[:_HASH_BYTES] != other[:_HASH_BYTES]:
        return 0
    pairs = zip(array("q", key[_HASH_BYTES:]), array("q", other[_HASH_BYTES:]), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


class Chunk[S: Sequence](NamedTuple):
    sequence: S
    start: int
    stop: int


class Scheduler[S: Sequence]:
    """First come, first served. When pages run out the newest sequence gives up its own, and recomputes later."""

    def __init__(self, pool: PagePool, max_batch: int, max_step_tokens: int) -> None:
        self.pool = pool
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0
        self.copies_pages = True  # so that a prefix is reused to its last token, and not only in whole pages
        self.copies: list[tuple[int, int]] = []  # (from, to) pages, to be copied all at once before the scheduled pass
        self._unwritten: set[int] = set()  # published pages that the scheduled pass has yet to fill
        self._max_batch = max_batch
        self._max_step_tokens = max_step_tokens
        self._full = False  # the first who waits was turned away, and nobody has left since

    def add(self, sequence: S) -> None:
        self._full &= bool(self.waiting)
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        self._full = False
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def restart(self) -> None:
        """Forget the cache. A step that was interrupted has published pages that it never wrote."""
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        for sequence in self.waiting:
            sequence.pages, sequence.cached = array("i"), 0
        self.pool.reset()

    def schedule(self) -> list[Chunk[S]]:
        """The chunks to compute now. They count as cached from here on, so that one pass can share a prefix."""
        chunks: list[Chunk[S]] = []
        budget = self._max_step_tokens
        preemptions, self.copies, self._unwritten = self.preemptions, [], set()
        while budget > 0:
            if len(chunks) == len(self.running) and (self.preemptions > preemptions or not self._admit()):
                break
            sequence = self.running[len(chunks)]
            if self._grow(sequence):
                chunks.append(self._advance(sequence, budget))
                budget -= chunks[-1].stop - chunks[-1].start
            else:
                self.waiting.appendleft(self.running.pop())
                self._release(self.waiting[0])
                self.preemptions += 1
        self._full = budget > 0
        return chunks

    def reserve_next(self, sequences: list[S]) -> bool:
        """Whether the next pass would be one new token of each of `sequences` and no more. They get its pages."""
        undisturbed = len(sequences) == len(self.running) and (self._full or not self.waiting)
        return undisturbed and all(self._grow(sequence, ahead=1) for sequence in sequences)

    def room_ahead(self, sequence: S, tokens: int) -> int:
        """How many of `tokens` guessed ones have a place in the cache. Nobody gives up a page for a guess."""
        while (
            len(sequence.pages) < pages_for(len(sequence.content_ids) + tokens)
            and self.pool.available
            and not self.waiting
        ):
            sequence.pages.append(self.pool.allocate())
        return min(tokens, len(sequence.pages) * PAGE_TOKENS - len(sequence.content_ids))

    def confirm(self, sequence: S) -> None:
        """The token that was computed after the cached tokens has become a key."""
        self._advance(sequence, 1)

    def trim(self, sequence: S) -> None:
        """Give back the pages that were taken for wrong guesses."""
        while len(sequence.pages) > pages_for(len(sequence.content_ids)):
            self.pool.release([sequence.pages.pop()])

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_batch:
            return False
        sequence = self.waiting[0]
        reusable = len(sequence.content_ids) - sequence.outputs if sequence.shares_pages else 0
        for index in range(reusable // PAGE_TOKENS):
            page = self.pool.share(sequence.page_key(index))
            if page is None:
                break
            sequence.pages.append(page)
        shared = len(sequence.pages)
        tokens, source = self._page_to_copy(sequence.page_key(shared, reusable)) if self.copies_pages else (0, 0)
        if not self._grow(sequence):
            self._release(sequence)
            return False
        sequence.cached = shared * PAGE_TOKENS + tokens
        if tokens:
            self.copies.append((source, sequence.pages[shared]))
        self.running.append(self.waiting.popleft())
        return True

    def _page_to_copy(self, key: bytes) -> tuple[int, int]:
        """(tokens, page) for the page that begins with the most of these. Looks and cues branch off in mid-page."""
        written = ((near, page) for near, page in self.pool.nearest(key) if page not in self._unwritten)
        return max(((_tokens_in_common(key, near), page) for near, page in written), default=(0, 0))

    def _grow(self, sequence: S, ahead: int = 0) -> bool:
        missing = pages_for(len(sequence.content_ids) + ahead) - len(sequence.pages)
        if missing > self.pool.available:
            return False
        for _ in range(missing):
            sequence.pages.append(self.pool.allocate())
        return True

    def _advance(self, sequence: S, budget: int) -> Chunk[S]:
        start = sequence.cached
        stop = min(len(sequence.content_ids), start + budget)
        sequence.cached = next(
            (block.stop for block in sequence.bidirectional if block.start < stop < block.stop), stop
        )
        for index in range(start // PAGE_TOKENS, sequence.cached // PAGE_TOKENS if sequence.shares_pages else 0):
            self.pool.publish(sequence.pages[index], sequence.page_key(index))
            self._unwritten.add(sequence.pages[index])
        return Chunk(sequence, start, sequence.cached)

    def _release(self, sequence: S) -> None:
        last, filled = divmod(sequence.cached, PAGE_TOKENS)
        if filled and sequence.shares_pages and self.copies_pages:
            self.pool.publish(sequence.pages[last], sequence.page_key(last, sequence.cached))
        self.pool.release(sequence.pages)
        sequence.pages, sequence.cached = array("i"), 0
