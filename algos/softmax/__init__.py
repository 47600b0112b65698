"""Algorithms of SoftmaxForward."""

from . import naive, warp_rows
