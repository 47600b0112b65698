"""Algorithms of WindowStarts."""

from . import naive, threads
