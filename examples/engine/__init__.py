"""A small continuous-batching engine, which docs/guides/inference-engine.md explains."""

from .models import Model
from .runner import Runner
from .scheduler import Limits, Request, Scheduler

__all__ = ["Limits", "Model", "Request", "Runner", "Scheduler"]
