"""Algorithms of Relayout."""

from . import naive, strided
