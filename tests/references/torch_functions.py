"""The functions that spec files name, written again in PyTorch."""

import torch

import oprkit as ok
from oprkit.testing.named_functions import NAMED_FUNCTIONS

IN_TORCH = {}
"""By oprkit's traced function."""


def twin(field, in_numpy, in_torch):
    IN_TORCH[getattr(ok.FusedAttnForward.Param(**{field: in_numpy}), field)] = in_torch
    return in_numpy


def _capped_relative(score, b, h, i, j, gains, relative):
    return 4 * torch.tanh(score * gains[b, h] / 4) + relative[h, torch.clamp(i - j, -40, 40)]


for _field, _functions in NAMED_FUNCTIONS.items():
    for _name, _function in _functions.items():
        # The others use Python's operators alone, which torch's tensors have too.
        twin(_field, _function, _capped_relative if _name == "capped_relative" else _function)
