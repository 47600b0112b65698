"""Algorithms of SequenceGather."""

from . import naive, rows
