"""The algorithms of convolution, pooling and their formats."""

from . import conv_bias, pooling, relayout_format
