"""What a decoding step of Transformers skips, it skips only where nothing could tell."""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch_helpers import Recorded

from oprkit.torch import compact_mask
from oprkit.torch.common import plain_call_records
from oprkit.torch.compact_mask import Pattern, TensorMask


@pytest.fixture
def x():
    return torch.ones(2)


def test_a_plain_call_has_plain_tensors_and_knows_whether_it_records(x):
    learned = torch.ones(2, requires_grad=True)
    assert plain_call_records((x, x)) is False and plain_call_records((x, learned)) is True
    with torch.no_grad():
        assert plain_call_records((x, learned)) is False
        assert plain_call_records((x, x.as_subclass(type("Wrapped", (torch.Tensor,), {})))) is None
        assert plain_call_records((x.to("meta"),)) is None


@pytest.mark.parametrize("watcher", [Recorded, torch.autograd.forward_ad.dual_level, lambda: torch.autocast("cpu")])
def test_a_call_that_is_watched_is_not_plain(x, watcher):
    with watcher():
        assert plain_call_records((x,)) is None


def test_a_call_that_is_transformed_is_not_plain(x):
    def marked(y):
        return y + (plain_call_records((y,)) is not None)

    assert marked(x).tolist() == [2, 2]
    assert torch.vmap(marked)(x).tolist() == [1, 1]


def causal_mask():
    return TensorMask.of(Pattern((1, 1, 2, 2), torch.float32, torch.device("cpu"), (True, -1, -1)), True)


@pytest.mark.parametrize("first_use", [nullcontext, torch.inference_mode, FakeTensorMode])
def test_masks_share_a_nan_and_nothing_else(monkeypatch, first_use):
    monkeypatch.setattr(compact_mask, "_NANS", {})
    with first_use():
        compact_mask._nan(torch.float32, torch.device("cpu"))
    edited, other = causal_mask(), causal_mask()
    edited.requires_grad = False
    edited.zero_()
    (nan,) = compact_mask._NANS.values()
    assert type(nan) is torch.Tensor and not nan.is_inference() and nan.isnan()
    assert other.untyped_storage().data_ptr() == nan.data_ptr()
    assert edited.is_edited() and not other.is_edited()
    assert (other == 0).tolist() == [[[[True, False], [True, True]]]]
