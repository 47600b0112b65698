"""An oprkit plugin. Importing it registers what it adds, and oprkit imports it through its entry point."""

from pathlib import Path

from . import rms_norm, short_softmax

SPECS = Path(__file__).with_name("specs.yaml")

__all__ = ["SPECS", "rms_norm", "short_softmax"]
