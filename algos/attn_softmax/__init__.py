"""Algorithms of AttnSoftmax."""

from . import naive, warp_rows
