"""Algorithms of AttnSoftmax and AttnSoftmaxBackward."""

from . import naive, warp_rows
