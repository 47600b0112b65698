"""Algorithms of KVCacheRead."""

from . import naive, rows
