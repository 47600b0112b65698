"""Algorithms of SoftmaxForward and SoftmaxBackward."""

from . import naive, warp_rows
