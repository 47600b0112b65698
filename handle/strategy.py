"""What a handle does about a problem that has no tuned result."""

from enum import Enum


class Strategy(Enum):
    """How a handle chooses an algorithm when none is pinned and the problem has no tuned result.

    Attributes:
        HEURISTIC: Take the most preferred available algorithm that meets the workspace limit and the attributes.
        PROFILE: Time the candidates at the problem's first query or call, and store the result in the tuning cache.
    """

    HEURISTIC = 1
    PROFILE = 2
