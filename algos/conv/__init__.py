"""The algorithms of convolution and its formats."""

from . import conv_bias, relayout_format
