"""Properties of algorithms that a caller can require or exclude."""

from enum import IntFlag


class Attribute(IntFlag):
    DEFAULT = 0
    REPRODUCIBLE = 1
    """The same bits on every run."""
    NAIVE = 2
    """A plain reference, not meant to be fast."""
    USABLE_DEPEND_ON_SHAPE = 4
    """Another batch size may make it unavailable."""
    ACCURACY_DEPEND_ON_BATCH = 8
    """A sample's result may vary with the rest of the batch."""
    EXACT = 16
    """Integer results equal `naive`'s bit for bit."""
    SLOW_TO_PLAN = 32
    """Each new shape costs the host about a second."""

    def __str__(self) -> str:
        return self.name or "DEFAULT"
