"""`create_block_mask`, and what is kept for a BlockMask, ours or torch's, so that it is built once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ...handle.errors import ArgumentError
from ..common import is_eager
from ..plain_values import as_int_pair, as_number
from .block_lists import MaskMod, block_states, list_blocks, lists_of, obeying
from .block_op import Sizes, build_blocks, serves
from .dynamo import CAN_FOLLOW, finish, follow, in_subgraph, is_replaying
from .values import Traced, require_mask_mod, trace

_LISTS = [
    f"{full}{side}_{part}" for full in ("", "full_") for side in ("kv", "q") for part in ("num_blocks", "indices")
]


@dataclass
class Built:
    """A mask function's blocks, as the kernels read them."""

    blocks: Tensor
    sizes: Sizes
    traced: Traced | None = None
    """None if a compiled function built it."""
    text: str = ""
    """The graph, as a compiler can pass it on."""
    versions: tuple[Any, ...] = ()


def _versions(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """An inference tensor does not count its changes."""
    return tuple([None if each.is_inference() else each._version for each in tensors])


def _places(tensors: tuple[Tensor, ...]) -> list[Any]:
    return [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in tensors]


def _describe(blocks: Tensor, sizes: Sizes, traced: Traced) -> Built:
    return Built(blocks, sizes, traced, traced.function.encode(), _versions(traced.tables))


def _build(traced: Traced, sizes: Sizes, device: torch.device) -> Built:
    return _describe(build_blocks(traced, sizes, device), sizes, traced)


@torch.compiler.allow_in_graph
def _build_followed(followed: tuple[Any, Any], sizes: Sizes, device: torch.device) -> Tensor:
    if is_replaying.get():
        return build_blocks(finish(*followed), sizes, device)
    return torch.empty(4, dtype=torch.int32, device=device)  # its true size depends on the graph, and nothing asks


class BuiltBlockMask(BlockMask):
    """What `create_block_mask` gives. torch's lists are made only if something reads them."""

    dq_write_order = dq_write_order_full = dq_kv_order = dq_kv_order_spt = None
    from_kv_blocks = staticmethod(BlockMask.from_kv_blocks)

    def __init__(self, mask_mod: MaskMod, built: Built, block_size: tuple[int, int]) -> None:
        self.mask_mod, self.seq_lengths, self.BLOCK_SIZE = mask_mod, built.sizes[2:], block_size
        self.made_from, self.made_for, self.built = mask_mod, built.sizes, built

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.made_for[:2], *self.seq_lengths)

    @cached_property
    def _listed(self) -> BlockMask:
        with torch.inference_mode(False):
            listed = list_blocks(self.made_from, self.made_for, self.BLOCK_SIZE, self.built.blocks.device)
        self._listed_versions = _versions(lists_of(listed))
        return listed

    def has_edited_lists(self) -> bool:
        if not (own := vars(self)).keys().isdisjoint(_LISTS):
            return True
        return "_listed" in own and _versions(lists_of(self._listed)) != self._listed_versions

    def __getattr__(self, name: str) -> Any:
        if name not in _LISTS:
            raise AttributeError(name)
        return getattr(self._listed, name)

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, mask_mod={getattr(self.mask_mod, '__name__', self.mask_mod)})"

    def to(self, device: torch.device | str) -> BlockMask:
        if not _is_as_made(self):
            return super().to(device)
        if (device := _as_device(device)) == self.built.blocks.device:
            return self
        traced = self.built.traced or trace(self.mask_mod, device, is_mask=True)
        moved = Traced(traced.function, tuple(table.to(device) for table in traced.tables))
        return BuiltBlockMask(self.mask_mod, _build(moved, self.made_for, device), self.BLOCK_SIZE)


def _is_as_made(mask: BlockMask) -> bool:
    """Users do replace these, and then the lists are meant."""
    if type(mask) is not BuiltBlockMask or mask.mask_mod is not mask.made_from or mask.seq_lengths != mask.made_for[2:]:
        return False
    return torch.compiler.is_dynamo_compiling() or not mask.has_edited_lists()


def _as_device(device: Any) -> torch.device:
    """With its index."""
    return torch.empty(0, device=("cuda" if torch.cuda.is_available() else "cpu") if device is None else device).device


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """A drop-in for FlexAttention's `create_block_mask`: find the blocks that a mask function hides.

    It runs on the device, and neither waits for it nor stores the dense mask. If a tensor that the function captured
    changes in place, the next eager `flex_attention` builds the mask again. Under `torch.compile`, in a CUDA graph or
    for an inference tensor, call this again yourself.

    Args:
        mask_mod: A function `(b, h, i, j)`, true where query `i` of sequence `b` and head `h` sees key `j`.
        B: The batch size, or None if the function does not read `b`.
        H: The number of query heads, or None if it does not read `h`.
        Q_LEN: The number of queries.
        KV_LEN: The number of keys.
        device: That of the queries. None is the current GPU if there is one, else the CPU.
        BLOCK_SIZE: The block size of torch's lists, such as `kv_indices`, which are made only if they are read. The
            kernels always use 128.
        _compile: Ignored.
        separate_full_blocks: Ignored.
        compute_dq_write_order: Ignored.
        dq_kv_order: Ignored.

    Returns:
        A `BlockMask` for `flex_attention`.

    Raises:
        ArgumentError: A size is negative, or `mask_mod` cannot be traced.
        ArgumentTypeError: `mask_mod` is no function of four arguments.
    """
    require_mask_mod(mask_mod)
    given = {"B": 1 if B is None else B, "H": 1 if H is None else H, "Q_LEN": Q_LEN, "KV_LEN": KV_LEN}
    sizes: Any = tuple([as_number(name, size, int) for name, size in given.items()])
    block = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else as_int_pair("BLOCK_SIZE", BLOCK_SIZE)
    if any(size < 0 for size in sizes) or min(block) < 1:
        raise ArgumentError(f"B, H, Q_LEN and KV_LEN are {sizes}, and BLOCK_SIZE {block}; they must be positive")
    place = _as_device(device)
    if torch.compiler.is_dynamo_compiling():
        if not CAN_FOLLOW:
            return _create_outside_graph(mask_mod, *sizes, place, block)
        blocks = in_subgraph(lambda: _build_followed(follow(mask_mod, place, True), sizes, place))
        return BuiltBlockMask(mask_mod, Built(blocks, sizes), block)
    return BuiltBlockMask(mask_mod, _build(trace(mask_mod, place, is_mask=True), sizes, place), block)


_create_outside_graph = torch.compiler.disable(create_block_mask)


@dataclass
class _Converted:
    """Of one of torch's masks. It holds the lists, so that no other tensors can take their addresses."""

    lists: tuple[Tensor, ...]
    key: Any
    states: Tensor
    built: Built | None = None


_converted: WeakKeyDictionary[BlockMask, _Converted] = WeakKeyDictionary()
_in_graphs: WeakKeyDictionary[BlockMask, dict[int, Built]] = WeakKeyDictionary()
"""What a CUDA graph reads lives as long as the mask, even if that is built again."""


def _is_current(built: Built, traced: Traced, sizes: Sizes) -> bool:
    if (old := built.traced) is not traced and not (
        old and old.function == traced.function and _places(old.tables) == _places(traced.tables)
    ):
        return False
    is_unchanged = built.versions == _versions(traced.tables)
    return is_unchanged and (built.sizes == sizes or serves(traced.function, built.sizes, sizes))


def prepare(mask: BlockMask, sizes: Sizes, q: Tensor) -> tuple[MaskMod, Built | None]:
    """The function that says it all, and its blocks for this call. Without those, the kernels find them."""
    is_ours = _is_as_made(mask)
    if not is_eager(q):
        return (mask.mask_mod, mask.built) if is_ours else (obeying(mask, block_states(mask)), None)
    # What is made during a capture has no values until the graph runs, so it is not kept.
    is_capturing = q.is_cuda and torch.cuda.is_current_stream_capturing()
    if is_ours:
        holder, mask_mod = mask, mask.mask_mod
        if (built := mask.built).traced is None:
            mask.built = _describe(built.blocks, built.sizes, trace(mask_mod, q.device, is_mask=True))
        traced = mask.built.traced
    else:
        holder = _convert(mask, may_keep=not is_capturing)
        mask_mod = obeying(mask, holder.states)
        traced = trace(mask_mod, q.device, is_mask=True)
    if (built := holder.built) is None or not _is_current(built, traced, sizes):
        built = _build(traced, sizes, q.device)
        holder.built = holder.built if is_capturing else built
    elif is_capturing:
        _in_graphs.setdefault(mask, {})[id(built)] = built
    return mask_mod, built


def _convert(mask: BlockMask, may_keep: bool) -> _Converted:
    lists = lists_of(mask)
    key = _places(lists), _versions(lists), mask.seq_lengths, mask.BLOCK_SIZE
    if (found := _converted.get(mask)) is None or found.key != key:
        with torch.inference_mode(False):
            found = _Converted(lists, key, block_states(mask))
        if may_keep:
            _converted[mask] = found
    return found
