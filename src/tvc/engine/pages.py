"""The KV cache's book-keeping: which pages are in use, and which hold a prefix worth keeping."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """A page is published under a key: a hash of all the tokens before it, and then its own. A full one can be shared.

    A published page that nobody uses is idle: it can be found again until it is evicted, oldest first.
    Host memory costs nothing until it is touched, so past `idle_allowance` (or as many pages as were ever
    in use at once) an idle page is evicted in preference to touching a new one.
    """

    def __init__(self, size: int, idle_allowance: int) -> None:
        self.size = size
        self._idle_allowance = idle_allowance
        self.reset()

    def reset(self) -> None:
        self.touched = 0
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._users: dict[int, int] = {}
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self._sorted_keys: list[bytes] = []

    @property
    def available(self) -> int:
        return self.size - len(self._users)

    def allocate(self) -> int:
        self._idle_allowance = max(self._idle_allowance, len(self._users) + 1)
        if self._blank:
            page = self._blank.pop()
        elif self.touched < self.size and len(self._idle) <= self._idle_allowance:
            page, self.touched = self.touched, self.touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            key = self._key_by_page.pop(page)
            del self._page_by_key[key], self._sorted_keys[bisect_left(self._sorted_keys, key)]
        self._users[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        """Start using the page published under `key`, if there is one."""
        page = self._page_by_key.get(key)
        if page is not None:
            self._idle.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1
        return page

    def nearest(self, key: bytes) -> list[tuple[bytes, int]]:
        """The two (key, page) that stand around `key` in order. No other key has a longer beginning in common."""
        at = bisect_left(self._sorted_keys, key)
        return [(near, self._page_by_key[near]) for near in self._sorted_keys[max(0, at - 1) : at + 1]]

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_by_key:
            self._page_by_key[key], self._key_by_page[page] = page, key
            insort(self._sorted_keys, key)

    def release(self, pages: Iterable[int]) -> None:
        # Last page first: an ending is worthless once its beginning has been evicted.
        for page in reversed(list(pages)):
            self._users[page] -= 1
            if self._users[page]:
                continue
            del self._users[page]
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                self._blank.append(page)
