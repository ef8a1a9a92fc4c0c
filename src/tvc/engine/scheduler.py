"""Choosing the tokens of the next forward pass. It touches no tensors."""

import hashlib
from array import array
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from tvc.engine.pages import PAGE_TOKENS, PagePool, pages_for


class Sequence:
    """Prefill and decoding are one thing here: `cached` catching up with `len(content_ids)`."""

    def __init__(self, content_ids: Iterable[int]) -> None:
        self.content_ids = array("q", content_ids)  # a text token's id; for an image cell, a hash of what it shows
        self.cached = 0
        self.outputs = 1  # tokens at the end whose output is wanted, so that the cache cannot stand in for them
        self.bidirectional: list[range] = []  # of tokens that see one another, so that a pass must not end inside one
        self.shares_pages = True
        self.pages = array("i")
        self._hashes = [b""]

    def prefix_hash(self, page: int) -> bytes:
        """Identifies all tokens up to the end of the sequence's `page`-th page."""
        while len(self._hashes) <= page + 1:
            start = (len(self._hashes) - 1) * PAGE_TOKENS
            content = self._hashes[-1] + self.content_ids[start : start + PAGE_TOKENS].tobytes()
            self._hashes.append(hashlib.blake2b(content, digest_size=16).digest())
        return self._hashes[page + 1]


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
        preemptions = self.preemptions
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
        for index in range(
            (len(sequence.content_ids) - sequence.outputs) // PAGE_TOKENS if sequence.shares_pages else 0
        ):
            page = self.pool.share(sequence.prefix_hash(index))
            if page is None:
                break
            sequence.pages.append(page)
        sequence.cached = len(sequence.pages) * PAGE_TOKENS
        if not self._grow(sequence):
            self._release(sequence)
            return False
        self.running.append(self.waiting.popleft())
        return True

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
            self.pool.publish(sequence.pages[index], sequence.prefix_hash(index))
        return Chunk(sequence, start, sequence.cached)

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.cached = array("i"), 0
