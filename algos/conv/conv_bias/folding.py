"""The host's side of folding.cuh."""

from ....handle.cuda.nvrtc import Constant
from ....handle.layout import Shape

UNFOLDED = (1, 1)


def folding_constants(fold: Shape, few_channels: int) -> dict[str, Constant]:
    return {"FOLD_H": fold[0], "FOLD_W": fold[1], "FEW_CHANNELS": few_channels}
