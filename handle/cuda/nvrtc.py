"""Source files to cubins, through NVRTC and a disk cache. None of this needs a GPU."""

import hashlib
import json
import logging
import re
import tempfile
import time
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..dtype import DType
from ..errors import ArgumentTypeError, CompileError
from ..folders import cache_folder
from ..symbols import pinned

logger = logging.getLogger("oprkit.compile")


class GeneratedSource(NamedTuple):
    """Generated CUDA code, which `load_kernel` takes as a constant and defines as a macro.

    It is compiled as it stands, so never build it from a user's text. A struct that it declares takes the place of one
    of the same name in the kernel's files, when the kernel's parameter is parsed.

    Attributes:
        text: The code. As a macro's body, it can have no preprocessor directives and no `//` comments.
    """

    text: str


Constant = bool | int | DType | GeneratedSource
"""What `CudaHandle.load_kernel` takes as a compile-time constant."""

_INCLUDE = re.compile(r'^#include (?:"(.+)"|<oprkit/(.+)>).*$', re.MULTILINE)
_DIGEST_BYTES = hashlib.sha256().digest_size
_include_folders: list[Path] = []


class Binary(NamedTuple):
    cubin: bytes
    """Or PTX, which the driver loads in the same way."""
    log: str
    """The compiler's report, with registers and spills."""


def add_include_folder(folder: Path) -> None:
    """Let every kernel include the headers in `folder`, as `#include <oprkit/name.cuh>`. Earlier folders win."""
    _include_folders.append(folder)


def declare(constants: Mapping[str, Constant]) -> str:
    """Source that defines the constants. A plain string is refused, so no caller's text becomes code."""
    lines = []
    for name, value in sorted(constants.items()):
        if not (name.isidentifier() and isinstance(value, Constant)):
            raise ArgumentTypeError(f"kernel constant {name!r} is {value!r}; it must be an int, a bool or a dtype")
        if isinstance(value, DType):
            lines.append(f"#define {name} ok::{value.name}_t")  # a macro, because numeric.cuh comes later
        elif isinstance(value, GeneratedSource):
            lines.append(f"#define {name} " + value.text.replace("\n", "\\\n"))
        else:
            lines.append(f"[[maybe_unused]] constexpr auto {name} = {json.dumps(pinned(value))};")
    return "\n".join(lines)


def read_source(path: Path) -> str:
    """The file with its headers pasted in, each once, so that one text is all that the compiler reads."""
    seen = set()

    def paste(file: Path) -> str:
        file = file.resolve()
        if file in seen:
            return ""
        seen.add(file)
        try:
            text = file.read_text(encoding="utf-8-sig").replace("#pragma once", "")
        except (OSError, UnicodeError) as error:
            raise CompileError(f"cannot read kernel source {file}: {error}") from error
        label = json.dumps(file.name)

        def header(match: re.Match[str]) -> str:
            folders, name = ([file.parent], match[1]) if match[1] else (_include_folders, match[2])
            found = next((folder / name for folder in folders if (folder / name).exists()), None)
            if found is None:
                raise CompileError(f"{file} includes {name}, which does not exist")
            next_line = text.count("\n", 0, match.start()) + 2
            return f"{paste(found)}\n#line {next_line} {label}"

        return f"#line 1 {label}\n{_INCLUDE.sub(header, text)}"

    return paste(path)


def _api() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


@cache
def version() -> str:
    """Identifies the compiler, patch release included."""
    from cuda import pathfinder

    try:
        library = pathfinder.load_nvidia_dynamic_lib("nvrtc")
    except pathfinder.DynamicLibNotFoundError as error:
        raise ImportError("NVRTC was not found") from error
    _, major, minor = _api().nvrtcVersion()
    # NVRTC does not report its patch release; its file's size tells those apart.
    return f"{major}.{minor} ({Path(library.abs_path).stat().st_size} bytes)"


def release() -> tuple[int, ...]:
    """As (13, 0)."""
    return tuple(map(int, version().partition(" ")[0].split(".")))


@cache
def known_targets() -> tuple[int, ...]:
    """As 90 for sm_90."""
    version()  # loads the library
    return tuple(_api().nvrtcGetSupportedArchs()[1])


def sm_of(arch: str) -> int:
    """As 90 for sm_90a or compute_90."""
    return int(arch.partition("_")[2].removesuffix("a"))


def target_for(arch: str) -> str:
    """`arch`, or for a GPU that is newer than NVRTC, the newest portable PTX, which the driver then compiles."""
    sm = sm_of(arch)
    if sm in known_targets():
        return arch
    return f"compute_{max(known for known in known_targets() if known < sm)}"


def compile_source(source: str, name: str, arch: str) -> Binary:
    """For an `arch` such as compute_80 it gives PTX."""
    target = target_for(arch)
    options = [f"--gpu-architecture={target}", "--std=c++17", "--device-as-default-execution-space", "-Xptxas=-v"]
    if tuple(_api().nvrtcVersion()[1:]) >= (12, 9):
        options.append("--no-cache")  # a hit in NVRTC's own cache comes without the report
    key = hashlib.sha256(json.dumps([version(), options, source]).encode()).hexdigest()
    entry = cache_folder() / "kernels" / key
    binary = _read_entry(entry)
    if binary is None:
        start = time.perf_counter()
        binary = _run_nvrtc(source, name, options, "CUBIN" if target.startswith("sm_") else "PTX")
        logger.info("compiled %s for %s in %.1f s", name, target, time.perf_counter() - start)
        _write_entry(entry, binary)
    return binary


def _run_nvrtc(source: str, name: str, options: list[str], output: str) -> Binary:
    nvrtc = _api()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        raw_log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw_log)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"{name} did not compile with NVRTC {version()} and {' '.join(options)}:\n{log}")
        code = bytes(getattr(nvrtc, f"nvrtcGet{output}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{output}")(program, code)
        return Binary(code, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


# An entry is the SHA-256 of the rest, the log, a zero byte and the cubin. A damaged one is a miss.
def _read_entry(entry: Path) -> Binary | None:
    try:
        data = entry.read_bytes()
    except OSError:
        return None
    digest, body = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if hashlib.sha256(body).digest() != digest:
        return None
    log, _, cubin = body.partition(b"\0")
    return Binary(cubin, log.decode())


def _write_entry(entry: Path, binary: Binary) -> None:
    body = binary.log.encode() + b"\0" + binary.cubin
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
            draft = Path(folder, entry.name)
            draft.write_bytes(hashlib.sha256(body).digest() + body)
            draft.replace(entry)
    except OSError as error:
        message = f"kernels are not being cached in {entry.parent} ({error.strerror}); set OPRKIT_CACHE_DIR"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
