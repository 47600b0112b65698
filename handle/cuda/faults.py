"""Bad values that kernels meet. They write to the host's memory, so that the host learns of them without waiting."""

import ctypes
from functools import cache

from ..errors import ArgumentError
from .lasting import Slots, lasting_memory

_RECORD_BYTES = 64
messages: list[tuple[str, str]] = []
"""For each bit of `Fault`, whom a kernel names and what is wrong. They come with the kernels' headers."""


@cache
def _records(ordinal: int) -> Slots:
    return Slots(lasting_memory(ordinal).on_host, _RECORD_BYTES, 1024)


class FaultRecord:
    """Of one handle. The first word has a bit for each fault, which a kernel may OR in. Then each fault has a word: 0
    if it was not met, else the index named plus 1, or -1 for no index."""

    def __init__(self, ordinal: int) -> None:
        self.address = _records(ordinal).take()
        self._words = memoryview((ctypes.c_int32 * (1 + len(messages))).from_address(self.address)).cast("B").cast("i")
        self.read, self.clean = self._words.tobytes, bytes(self._words.nbytes)

    def raise_faults(self) -> None:
        """Once `read()` differs from `clean`."""
        found, bits, self._words[0] = [], self._words[0], 0
        for index, (subject, rule) in enumerate(messages):
            if word := self._words[1 + index] or -(bits >> index & 1):
                self._words[1 + index] = 0
                found.append(f"{subject} {word - 1}: {rule}" if word > 0 else f"some {subject}: {rule}")
        raise ArgumentError(f"an earlier call met a bad value on the device, and has no result for {'; '.join(found)}")
