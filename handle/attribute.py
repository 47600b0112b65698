"""Properties of algorithms that a caller can require or exclude."""

from enum import IntFlag


class Attribute(IntFlag):
    """Flags that describe an algorithm. Combine them with `|`.

    A handle's `positive_attr` requires them of every algorithm it chooses, and its `negative_attr` excludes them.

    Attributes:
        DEFAULT: No flag.
        REPRODUCIBLE: The same inputs give the same bits on every run.
        NAIVE: A plain reference implementation, not meant to be fast.
        USABLE_DEPEND_ON_SHAPE: Another batch size may make it unavailable.
        ACCURACY_DEPEND_ON_BATCH: A sample's result may vary with the rest of the batch.
        EXACT: Integer results equal those of the reference algorithm, `naive`, bit for bit.
        SLOW_TO_PLAN: Each new shape costs about a second of host time.
    """

    DEFAULT = 0
    REPRODUCIBLE = 1
    NAIVE = 2
    USABLE_DEPEND_ON_SHAPE = 4
    ACCURACY_DEPEND_ON_BATCH = 8
    EXACT = 16
    SLOW_TO_PLAN = 32

    def __str__(self) -> str:
        return self.name or "DEFAULT"
