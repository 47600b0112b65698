"""Time oprkit beside its peers, on suite.yaml or on random cases: python benchmarks/run.py prefill [CASE ...]"""

import argparse
import importlib
from contextlib import ExitStack
from pathlib import Path

import torch
from checkout import import_checkout
from lineup import DEFAULT_PEERS, GROUPS, PEERS, VARIANTS, cases_of
from measuring import compile_ahead, measure
from random_cases import RANDOM_GROUPS, draw_cases
from report import Report
from timing import ROUNDS

from oprkit.testing import posing_as
from oprkit.testing.gpus import GPUS

_MOST_RANDOM = 10_000


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("group", choices=GROUPS)
    add("cases", nargs="*", help="default: all of the group")
    add("--random", type=int, metavar="N", help=f"draw N cases in place of the suite's, for {', '.join(RANDOM_GROUPS)}")
    add("--seed", type=int, default=0, help="of those cases; default: %(default)s")
    add("--algorithms", nargs="+", help="oprkit's, `heuristic`, `tuned` or `profile`; default: all")
    add("--peers", nargs="*", choices=PEERS, default=DEFAULT_PEERS, help="none if empty; default: %(default)s")
    add("--skip", nargs="+", default=[], metavar="CONTENDER:CASE", help="leave these out; * matches any text")
    add("--baseline", type=Path, metavar="FOLDER", help="also time the same algorithms of another checkout")
    add("--pose-as", choices=GPUS, help="oprkit takes that GPU's PTX and shared-memory limit, on all of this one's SMs")
    add("--variants", nargs="+", choices=VARIANTS, default=[], help="of the prefill, decode, step or mla cases")
    add("--apart", action="store_true", help="put a tiny kernel before each call, to part it from the last")
    add("--rounds", type=int, default=ROUNDS, help="turns that each contender takes; default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="append each result to it, as a line of JSON")
    add("--compile", type=int, metavar="PROCESSES", help="time nothing: compile oprkit's and the peers' kernels")
    options = parser.parse_args()
    if options.random is not None and not (options.group in RANDOM_GROUPS and 1 <= options.random <= _MOST_RANDOM):
        parser.error(f"--random draws 1 to {_MOST_RANDOM} cases, for {', '.join(RANDOM_GROUPS)}")
    suite = draw_cases(options.group, options.random, options.seed) if options.random else cases_of(options.group)
    if unknown := set(options.cases) - suite.keys():
        parser.error(f"unknown cases {sorted(unknown)}; {options.group} has {', '.join(suite)}")
    if malformed := [pattern for pattern in options.skip if pattern.count(":") != 1]:
        parser.error(f"--skip has {malformed}; write CONTENDER:CASE, such as 'fa3:phi2*'")
    if options.rounds < 1 or (options.compile is not None and options.compile < 1):
        parser.error("--rounds and --compile must be at least 1")
    if options.baseline:
        options.baseline = options.baseline.resolve()
        if not (options.baseline / "api" / "__init__.py").is_file():
            parser.error(f"--baseline {options.baseline} is not a checkout of oprkit: it has no api/__init__.py")
        import_checkout(options.baseline)
        if options.pose_as and not (options.baseline / "api" / "testing" / "posing.py").is_file():
            parser.error(f"--baseline {options.baseline} is of an oprkit that cannot pose")
    if not torch.version.cuda:
        parser.error("it needs a GPU, and a build of torch for CUDA")
    options.cases = {name: suite[name] for name in options.cases or suite}
    return options


def posing(options: argparse.Namespace) -> ExitStack:
    """The peers fill the GPU, so oprkit keeps its size too. It opens no GPU, and the forked processes inherit it."""
    stack = ExitStack()
    if options.pose_as:
        stack.enter_context(posing_as(options.pose_as, real_size=True))
        if options.baseline:
            testing = importlib.import_module(f"{import_checkout(options.baseline).__name__}.testing")
            stack.enter_context(testing.posing_as(options.pose_as, real_size=True))
    return stack


def main() -> None:
    options = read_options()
    report = Report(options)
    with posing(options):
        (compile_ahead if options.compile else measure)(options, report)
    report.summarise()
    raise SystemExit(any(name not in PEERS for _, name in report.failures))


if __name__ == "__main__":
    main()
