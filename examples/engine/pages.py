"""Hands out the cache's pages, and remembers what the full ones hold so that later requests can share them."""

import hashlib
from collections import Counter

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def fingerprint(previous: bytes, tokens: list[int]) -> bytes:
    """A page's keys depend on every token before it too, so each fingerprint covers the previous page's."""
    return hashlib.sha256(previous + repr(tokens).encode()).digest()


class PagePool:
    def __init__(self, count: int) -> None:
        self.users: Counter[int] = Counter()
        self.free = dict.fromkeys(range(count))  # in order of release; a free page keeps its contents until it is taken
        self.cached: dict[bytes, int] = {}
        self.fingerprints: dict[int, bytes] = {}

    def find(self, tokens: list[int]) -> list[int]:
        """The pages that already hold the start of `tokens`."""
        found, mark = [], b""
        for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
            mark = fingerprint(mark, tokens[end - PAGE_TOKENS : end])
            if mark not in self.cached:
                break
            found.append(self.cached[mark])
        return found

    def take(self, found: list[int], count: int) -> list[int] | None:
        """`found`, then new pages up to `count` in all. None if too few are free."""
        if count - len(found) > len(self.free) - sum(page in self.free for page in found):
            return None
        for page in found:
            self.free.pop(page, None)
        pages = found + [self._evict() for _ in range(count - len(found))]
        self.users.update(pages)
        return pages

    def _evict(self) -> int:
        page = next(iter(self.free))
        del self.free[page]
        mark = self.fingerprints.pop(page, b"")
        if self.cached.get(mark) == page:
            del self.cached[mark]
        return page

    def publish(self, pages: list[int], index: int, tokens: list[int]) -> None:
        """Offer a request's page to others, now that it is full and will not be written again."""
        previous = self.fingerprints[pages[index - 1]] if index else b""
        mark = fingerprint(previous, tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
        self.fingerprints[pages[index]] = mark
        self.cached.setdefault(mark, pages[index])

    def release(self, pages: list[int]) -> None:
        # Last page first, because a prefix is of use only from its start.
        for page in reversed(pages):
            self.users[page] -= 1
            if not self.users[page]:
                self.free[page] = None
