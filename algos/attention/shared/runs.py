"""The host side of runs.cuh."""


def lanes_for(runs: int) -> int:
    """The group of lanes that shares a row of so many runs."""
    return next((lanes for lanes in (1, 2, 4, 8, 16) if runs <= lanes), 32)
