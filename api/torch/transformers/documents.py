"""Finds the documents of a packed batch in `cu_seq_lens_q`, `position_ids` or `seq_idx`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...handle.errors import ArgumentError, UnsupportedError
from ..compact_mask import Documents

OFFSET_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def is_capturing(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def can_read(tensor: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta or torch.jit.is_tracing()
    return not (is_traced or is_capturing(tensor) or torch._C._functorch.is_batchedtensor(tensor))


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"this batch has several documents in a row, which cannot be kept apart: {reason}. "
        "Give each document a row of its own, with an attention_mask"
    )


def marker_of(keywords: Mapping[str, Any], shape: tuple[int, int]) -> str | None:
    """The keyword that would show the documents of [batch, tokens]. A single token has none."""
    if shape[1] == 1:
        return None
    if keywords.get("cu_seq_lens_q") is not None or keywords.get("cu_seq_lens_k") is not None:
        return "cu_seq_lens_q"
    for name in ("seq_idx", "position_ids"):
        if isinstance(marks := keywords.get(name), Tensor):
            # M-RoPE's three axes repeat and jump within an image. A fourth, in front of them, counts tokens.
            rows = marks.shape[1:] if marks.ndim == 3 and marks.shape[0] == 4 else marks.shape
            if rows in (shape, (1, shape[1]), shape[1:]):
                return name
    return None


def restarts_in(marker: str, marks: Tensor, shape: tuple[int, int], real: Tensor | None) -> Tensor:
    """Where a document follows another in its row. Padding has arbitrary positions, and starts none."""
    marks = (marks[0] if marks.ndim == 3 else marks).expand(shape)
    real = None if real is None else real.to(marks.device)
    if marker == "seq_idx":
        starts = pad(marks.diff() != 0, (1, 0))
    else:
        marks = marks if real is None else torch.where(real, marks, marks.amax())
        starts = marks == marks.amin(1, keepdim=True)
    return pad(starts[:, 1:], (1, 0)) if real is None else starts & real & (real.cumsum(1) > 1)


def _offsets_of(starts: Tensor) -> tuple[Tensor, int]:
    """On the host. The bound is rounded up, so that batches share their plans."""
    offsets = pad(starts.flatten().nonzero().flatten(), (0, 1), value=starts.numel()).int()
    return offsets, min(1 << (int(offsets.diff().max()) - 1).bit_length(), starts.shape[1])


def _read_restarts(restarts: Tensor, real: Tensor | None, device: torch.device) -> Documents | None:
    found, is_real = torch.stack([restarts, torch.ones_like(restarts) if real is None else real]).cpu()
    if not found.any():
        return None
    changes = pad(is_real[:, 1:] != is_real[:, :-1], (1, 0), value=True)
    numbers = restarts.to(device).cumsum(1)
    if (changes & is_real & ~found & (is_real.cumsum(1) > 1)).any():  # padding within a document
        return Documents(numbers, None, found.shape[1])
    offsets, longest = _offsets_of(found | changes)
    return Documents(numbers, offsets.to(device), longest)


def offsets_in(keywords: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Those of the queries and of the keys."""
    of_q, of_k = pair = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if not all(isinstance(x, Tensor) and x.ndim == 1 and len(x) > 1 and not x.is_floating_point() for x in pair):
        found = [f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else x for x in pair]
        raise ArgumentError(f"cu_seq_lens_q and cu_seq_lens_k are {found}; both must be integer [documents + 1]")
    return of_q, of_k


def _read_offsets(
    keywords: Mapping[str, Any], shape: tuple[int, int], real: Tensor | None, device: torch.device
) -> Documents | None:
    (batch, tokens), given = shape, offsets_in(keywords)
    parts = [*given, torch.ones(batch * tokens, dtype=torch.bool, device=given[0].device) if real is None else real]
    of_q, of_k, is_real = torch.cat([x.flatten().to(given[0]) for x in parts]).cpu().split([x.numel() for x in parts])
    end, starts = int(of_q[-1]), torch.isin(torch.arange(batch * tokens), of_q).view(shape)
    leaves_tokens_out = real is not None and is_real[end:].any()
    if of_q[0] or (of_q.diff() < 0).any() or end > batch * tokens or leaves_tokens_out or not starts[:, 0].all():
        raise ArgumentError(
            f"cu_seq_lens_q is {of_q.tolist()}; it must rise from 0 to {batch * tokens}, "
            f"the tokens of the flattened [{batch}, {tokens}] batch, and include the start of each row"
        )
    is_real = is_real.view(shape).bool()
    restarts = starts & (is_real.cumsum(1) - is_real.int() > 0)
    if len(of_q) != len(of_k) or (restarts.any() and not torch.equal(of_q, of_k)):
        raise refusal(f"cu_seq_lens_k is {of_k.tolist()}, which differs from cu_seq_lens_q, {of_q.tolist()}")
    return _read_restarts(restarts, is_real, device)


@torch.library.custom_op("oprkit::document_offsets", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _document_offsets(restarts: Tensor) -> tuple[Tensor, Tensor]:
    """The second tensor is empty: its first size is the bound on the lengths."""
    offsets, longest = _offsets_of(pad(restarts[:, 1:], (1, 0), value=True).cpu())
    return offsets.to(restarts.device), restarts.new_empty(longest, 0)


@_document_offsets.register_fake
def _(restarts: Tensor) -> tuple[Tensor, Tensor]:
    count, longest = (torch.library.get_ctx().new_dynamic_size(min=2) for _ in range(2))
    return restarts.new_empty(count, dtype=torch.int32), restarts.new_empty(longest, 0)


@torch.library.custom_op("oprkit::unless_packed", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def unless_packed(marks: Tensor, restarts: Tensor, reason: str) -> Tensor:
    """A copy of `marks`. The model goes on with it, so that no compiler drops the check."""
    if restarts.any():
        raise refusal(reason)
    return marks.clone(memory_format=torch.contiguous_format)


@unless_packed.register_fake
def _(marks: Tensor, restarts: Tensor, reason: str) -> Tensor:
    return marks.new_empty(marks.shape)


def trust_offsets(offsets: Tensor, shape: tuple[int, int], is_whole_mask: bool) -> Documents:
    """With no wait for the device. No document is longer than its row."""
    offsets = offsets.int().contiguous()
    numbers = torch.searchsorted(offsets, torch.arange(shape[0] * shape[1], device=offsets.device), right=True)
    return Documents(numbers.view(shape), offsets if is_whole_mask else None, shape[1])


def find_documents(
    marker: str, keywords: Mapping[str, Any], shape: tuple[int, int], real: Tensor | None, device: torch.device
) -> Documents | None:
    """With one wait for the device, and None if no row has two. Where values cannot be read, as under torch.compile,
    the result is right whether the batch is packed or not. `real` is False at padding."""
    if marker == "cu_seq_lens_q":
        offsets = offsets_in(keywords)[0]
        if can_read(offsets):
            return _read_offsets(keywords, shape, real, device)
        return trust_offsets(offsets.to(device), shape, is_whole_mask=real is None)
    restarts = restarts_in(marker, keywords[marker].to(device), shape, real)
    if can_read(restarts):
        return _read_restarts(restarts, real, device)
    if real is not None or not torch.compiler.is_compiling():
        return Documents(restarts.cumsum(1), None, shape[1])
    offsets, bound = _document_offsets(restarts)
    return Documents(restarts.cumsum(1), offsets, bound.shape[0])
