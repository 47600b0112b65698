"""Algorithms of NextRngState."""

from . import atomic, naive
