"""Algorithms of DropoutForward and DropoutBackward, which are one computation."""

from . import naive, strided
