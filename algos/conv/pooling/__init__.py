"""Algorithms of PoolingForward."""

from . import naive, windows
