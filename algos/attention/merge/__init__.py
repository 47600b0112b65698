"""Algorithms of MergeAttn."""

from . import naive, rows
