"""Algorithms of MergeAttn."""

from . import naive
