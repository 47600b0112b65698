"""Algorithms of SequenceScatter."""

from . import naive, rows
