"""Algorithms of CreateBlockMask."""

from . import blocks, naive
