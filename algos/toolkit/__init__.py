"""What algorithms are built from."""

from . import faults
