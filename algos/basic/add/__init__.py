"""Algorithms of Add."""

from . import naive, strided
