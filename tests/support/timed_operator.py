"""Toy operators whose algorithms take known times, on a clock that only they advance."""

from collections import Counter

from toy_operator import add_algorithm, define

import oprkit as ok
from oprkit.opr.core.tuning.rig import Rig

runs = Counter()
_clock = [0.0]


def timed(operator, name, microseconds, *, run=None, **options):
    def action(handle, src, dst, bundle):
        runs[name] += 1
        _clock[0] += microseconds
        if run:
            run(src.numpy(), dst.numpy())
        else:
            dst.numpy()[...] = src.numpy()

    add_algorithm(operator, name, action, **options)


def _microseconds(self, launch):
    before = _clock[0]
    launch(0)
    return _clock[0] - before


def use_toy_clock(patch):
    patch.setattr(Rig, "microseconds", _microseconds)
    runs.clear()


Race = define("Race")
timed(Race, "preferred", 90, priority=9, attribute=ok.Attribute.REPRODUCIBLE)
timed(Race, "greedy", 30, workspace=4096)
timed(Race, "steady", 60, attribute=ok.Attribute.REPRODUCIBLE)
