"""Algorithms of PageScatter."""

from . import naive, pages
