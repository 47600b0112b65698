"""Algorithms of RelayoutFormat."""

from . import naive, tiled
