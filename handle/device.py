"""Names of devices and streams."""

import re
from typing import Any, Literal, NamedTuple

from .errors import ArgumentError, ArgumentTypeError


class Device(NamedTuple):
    """Where memory lives. It prints as "cpu" or "cuda:N".

    Attributes:
        kind: "cpu" or "cuda".
        ordinal: The GPU's index; 0 for the CPU.
    """

    kind: Literal["cpu", "cuda"]
    ordinal: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.ordinal}"


CPU = Device("cpu")


def parse_device(device: object) -> Device:
    """Read "cpu", "cuda", "cuda:1", or anything that prints so, as a torch.device does."""
    match = re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", str(device))
    if not match:
        raise ArgumentError(f"device is {device!r}; it must be 'cpu', 'cuda' or 'cuda:N'")
    return CPU if match[0] == "cpu" else Device("cuda", int(match[1] or 0))


class Stream(NamedTuple):
    """A CUDA stream's address, and the caller's object that keeps it alive."""

    pointer: int
    owner: object = None

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


DEFAULT_STREAM = Stream(0)


def as_stream(stream: Any) -> Stream:
    """Read an address, a torch stream, or any object with CUDA's stream protocol, such as CuPy's."""
    if isinstance(stream, Stream):
        return stream
    if isinstance(stream, int) and stream >= 0:
        return Stream(stream)
    if hasattr(stream, "cuda_stream"):
        return Stream(stream.cuda_stream, stream)
    if hasattr(stream, "__cuda_stream__"):
        return Stream(stream.__cuda_stream__()[1], stream)
    raise ArgumentTypeError(f"stream is {stream!r}; it must be a CuPy or torch stream, or a stream's address")
