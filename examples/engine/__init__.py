"""A small continuous-batching engine, which docs/inference-engine.md explains."""

from .runner import Runner
from .scheduler import Limits, Request, Scheduler

__all__ = ["Limits", "Request", "Runner", "Scheduler"]
