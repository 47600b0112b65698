"""The Param of the attention layer, and the sizes that follow from it alone."""

import math
from dataclasses import dataclass
from enum import Enum
from types import MappingProxyType

from ...handle.errors import ArgumentError
from ...handle.layout import Shape
from ...handle.tensor import Tensor
from ..basic.random_state import SeededParam


class AttnMaskType(Enum):
    """The kind of mask that `MultiHeadAttnForward` applies. `L` is the number of queries in a sequence.

    Attributes:
        NO_MASK: Every query sees every key.
        DEFAULT_MASK: Causal, aligned at the top left. `attn_mask` is not read.
        CUDNN_STYLE_MASK: `attn_mask` is one int32 vector of `lo[L]`, `hi[L]`, `q_len[batch]` and `k_len[batch]`. Query
            `i` of sequence `n` sees the keys from `lo[i]` up to but not including `min(hi[i], k_len[n])`, and the rows
            of `out` from `q_len[n]` on are zeros.
        USER_DEFINED_MASK: `attn_mask` is added to the scaled scores. It is `[L, keys]` or
            `[batch * num_heads, L, keys]`, appended keys included, in the data's dtype or float32.
    """

    NO_MASK = 0
    DEFAULT_MASK = 1
    CUDNN_STYLE_MASK = 2
    USER_DEFINED_MASK = 3


class TensorCombinationType(Enum):
    """Declares which optional inputs `MultiHeadAttnForward` is given.

    Attributes:
        NONE: Neither `attn_mask` nor `bias_k` and `bias_v`.
        ONLY_MASK: `attn_mask`.
        ONLY_BIASKV: `bias_k` and `bias_v`.
        ALL: All three.
    """

    NONE = 0
    ONLY_MASK = 1
    ONLY_BIASKV = 2
    ALL = 3


@dataclass(frozen=True, kw_only=True)
class MultiHeadAttnParam(SeededParam):
    """MegDNN's fields. A projection's size counts all heads together, and 0 means no projection."""

    aliases = MappingProxyType({"embeding_size": "embedding_size"})

    num_heads: int = 1
    embedding_size: int = 0
    k_size: int = 0
    v_size: int = 0
    qproj_size: int = 0
    kproj_size: int = 0
    vproj_size: int = 0
    oproj_size: int = 0
    qbias: bool = False
    kbias: bool = False
    vbias: bool = False
    obias: bool = False
    sm_scaler: float = 1.0
    input_order: int = 0
    attn_mask_type: AttnMaskType = AttnMaskType.NO_MASK
    tensor_combination_type: TensorCombinationType = TensorCombinationType.NONE
    add_zero_attn: bool = False
    need_weights: bool = False
    reslink: bool = False
    training: bool = True
    seed: int = 0
    attn_prob: float = 0.0
    out_prob: float = 0.0

    def check(self) -> None:
        self.require_range("num_heads", 1)
        self.require_range("embedding_size k_size v_size qproj_size kproj_size vproj_size oproj_size", 0)
        self.require_range("input_order", 0, 5)
        self.check_seed()
        self.require_probability("attn_prob out_prob")

    def check_consistent(self) -> None:
        """Rules between fields. They wait for a query, so that a Param can be changed one field at a time."""
        for name in ("embedding_size", "k_size", "v_size"):
            if not getattr(self, name):
                raise ArgumentError(f"{name} is 0; it must be set to the width of that input")
        for part in "qkvo":
            size = self.projection_size(part)
            if part != "o" and size % self.num_heads:
                raise ArgumentError(f"{part}proj_size is {size}; it must be a multiple of num_heads, {self.num_heads}")
            if getattr(self, f"{part}bias") and not size:
                raise ArgumentError(f"{part}bias is set, but {part}proj_size is 0; a bias needs its projection")
        if self.head_size("q") != self.head_size("k"):
            raise ArgumentError(
                f"a head of the queries is {self.head_size('q')} wide and one of the keys {self.head_size('k')}; "
                "qproj_size and kproj_size must make them equal"
            )
        if self.reslink and self.width("o") != self.embedding_size:
            raise ArgumentError(f"reslink needs an output as wide as embedding_size, not {self.width('o')}")
        needs_tensor = self.attn_mask_type in (AttnMaskType.USER_DEFINED_MASK, AttnMaskType.CUDNN_STYLE_MASK)
        if needs_tensor and not self.has_mask_tensor:
            raise ArgumentError(
                f"tensor_combination_type is {self.tensor_combination_type.name}; "
                f"{self.attn_mask_type.name} needs ONLY_MASK or ALL"
            )

    @property
    def has_mask_tensor(self) -> bool:
        return self.tensor_combination_type in (TensorCombinationType.ONLY_MASK, TensorCombinationType.ALL)

    @property
    def has_bias_kv(self) -> bool:
        return self.tensor_combination_type in (TensorCombinationType.ONLY_BIASKV, TensorCombinationType.ALL)

    @property
    def appended_keys(self) -> int:
        return self.has_bias_kv + self.add_zero_attn

    @property
    def has_dropout(self) -> bool:
        return self.training and bool(self.attn_prob or self.out_prob)

    @property
    def is_time_major(self) -> bool:
        return self.input_order >= 3

    def projection_size(self, part: str) -> int:
        """`part` is "q", "k", "v" or "o", here and below."""
        return int(getattr(self, f"{part}proj_size"))

    def input_width(self, part: str) -> int:
        if part == "o":
            return self.num_heads * self.head_size("v")
        return {"q": self.embedding_size, "k": self.k_size, "v": self.v_size}[part]

    def width(self, part: str) -> int:
        """After the projection, if there is one."""
        return self.projection_size(part) or self.input_width(part)

    def head_size(self, part: str) -> int:
        """A projection is split among the heads; an unprojected input is shared whole."""
        return self.projection_size(part) // self.num_heads or self.input_width(part)

    def weight_shapes(self) -> dict[str, Shape]:
        """The pieces of `qkvo_weight_bias` in order, named "Wq" to "bo". A matrix is (input, output)."""
        sizes = {part: size for part in "qkvo" if (size := self.projection_size(part))}
        matrices: dict[str, Shape] = {f"W{part}": (self.input_width(part), size) for part, size in sizes.items()}
        return matrices | {f"b{part}": (size,) for part, size in sizes.items() if getattr(self, f"{part}bias")}

    def weight_count(self) -> int:
        """The number of elements of `qkvo_weight_bias`."""
        return sum(map(math.prod, self.weight_shapes().values()))

    def split_weights(self, packed: Tensor) -> dict[str, Tensor]:
        """Views of the pieces of `qkvo_weight_bias`."""
        rest, pieces = packed.reshape(packed.layout.size), {}
        for name, shape in self.weight_shapes().items():
            pieces[name], rest = rest[: math.prod(shape)].reshape(*shape), rest[math.prod(shape) :]
        return pieces
