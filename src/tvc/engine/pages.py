"""The KV cache's book-keeping: which pages are in use, and which hold a prefix worth keeping."""

from collections import OrderedDict
from collections.abc import Iterable

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """A full page is published under a hash of all the tokens up to its end, and can then be shared.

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
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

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
            del self._page_by_hash[self._hash_by_page.pop(page)]
        self._users[page] = 1
        return page

    def share(self, prefix_hash: bytes) -> int | None:
        """Start using the page published under `prefix_hash`, if there is one."""
        page = self._page_by_hash.get(prefix_hash)
        if page is not None:
            self._idle.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1
        return page

    def publish(self, page: int, prefix_hash: bytes) -> None:
        if prefix_hash not in self._page_by_hash:
            self._page_by_hash[prefix_hash] = page
            self._hash_by_page[page] = prefix_hash

    def release(self, pages: Iterable[int]) -> None:
        # Last page first: an ending is worthless once its beginning has been evicted.
        for page in reversed(list(pages)):
            self._users[page] -= 1
            if self._users[page]:
                continue
            del self._users[page]
            if page in self._hash_by_page:
                self._idle[page] = None
            else:
                self._blank.append(page)
