"""The source of a model's module, for what has to be known before the model runs and shows nowhere else."""

import functools
import inspect
from types import ModuleType


@functools.cache
def source_of(module: ModuleType | None) -> str:
    """Empty if there is none, as for a class typed in at a prompt."""
    try:
        return "" if module is None else inspect.getsource(module)
    except (OSError, TypeError):
        return ""
