"""Algorithms of ReduceSum."""

from . import naive, strided
