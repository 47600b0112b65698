"""What a handle does about a problem that has no tuned result."""

from enum import Enum


class Strategy(Enum):
    HEURISTIC = 1
    """Takes the most preferred algorithm that fits."""
    PROFILE = 2
    """Measures the candidates, and stores what it found."""
