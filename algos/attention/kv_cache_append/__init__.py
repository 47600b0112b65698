"""Algorithms of KVCacheAppend."""

from . import naive, rows, slots
