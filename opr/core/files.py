"""Reading and writing the files that users name."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

from ...handle.errors import ArgumentError, ArgumentTypeError


def as_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path)
    except TypeError:
        raise ArgumentTypeError(f"path is {path!r}; it must be a str or a Path") from None


def read_at_most(path: Path, limit: int) -> bytes:
    """The limit also holds for a pipe or a device, which has no size."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ArgumentError(f"it is over the limit of {limit >> 20} MiB")
    return data


def write_whole(path: Path, text: str) -> None:
    """Afterwards the file has all of the text or, whatever stopped the write, what it had before."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_text(text, encoding="utf-8")
        return
    target = Path(os.path.realpath(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    # Unlike a temporary file, one in a temporary folder gets the usual permissions.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".oprkit-") as folder:
        draft = Path(folder, "draft")
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
