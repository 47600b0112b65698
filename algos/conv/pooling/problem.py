"""What the algorithms of PoolingForward agree on."""

from dataclasses import replace

from ....handle.dtype import DType
from ....opr.conv.conv_bias_param import Format
from ....opr.conv.pooling import PoolingMode
from ...toolkit.quantized import WITH_ZERO_POINTS

EVERY_POOLING = replace(
    WITH_ZERO_POINTS,
    inputs=("src",),
    params=(
        *(f"mode={each.name}" for each in PoolingMode),
        *(f"format={each.name}" for each in Format),
        *(f"{name}_{axis}" for name in ("pad", "stride", "window") for axis in "hw"),
        "pad_bottom",
        "pad_right",
    ),
)


def averaged_as(src: DType, dst: DType) -> tuple[DType, DType]:
    """The dtypes that an average reads and rounds in. Within one dtype it rounds stored values, as MegDNN does."""
    if src != dst or not src.is_quantized:
        return src, dst
    stored = src.with_numbers((1.0, 0))
    return stored, stored
