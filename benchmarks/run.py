"""Time oprkit beside its peers on the cases of suite.yaml: python benchmarks/run.py prefill [CASE ...]"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import backward
import conv
import decode
import layer
import prefill
import relayout
import torch
import training
import yaml
from timing import Call, Replay, Workload, alternate

import oprkit as ok

GROUPS = {
    "prefill": (prefill, "TFLOP/s"),
    "backward": (backward, "TFLOP/s"),
    "decode": (decode, "TB/s"),
    "layer": (layer, "TFLOP/s"),
    "training": (training, "TFLOP/s"),
    "conv": (conv, "TOP/s"),
    "relayout": (relayout, "TB/s"),
}
QUICK_PEERS = ["cudnn", "cudnn-int8", "cudnn-fp16", "copy", "fa2", "module", "composed"]
# These compile for minutes on first use.
FLASHINFER_PEERS = ["flashinfer-fa3", "flashinfer", "xqa"]
# bfloat16 attention is off by about 0.003 in a typical row.
MAX_ROW_ERROR = 0.02


class Contender(NamedTuple):
    make_calls: Callable[[], list[Call]]
    workload: Workload
    rivals: list[str]
    """Those whose times are shown over its own."""


def cases_of(group: str) -> dict[str, dict[str, Any]]:
    suite = yaml.safe_load(Path(__file__).with_name("suite.yaml").read_text())
    suite["backward"] = {name: case for name, case in suite["prefill"].items() if "min_len" not in case}
    return suite["layer" if group == "training" else group]


def line_up(workload: Workload, options: argparse.Namespace) -> dict[str, Contender]:
    peers = {name: Contender(make, workload, []) for name, make in workload.peers.items() if name in options.peers}
    chosen = [name for name in workload.ours if name in (options.algorithms or [name])]
    ours = {f"oprkit.{name}": Contender(workload.ours[name], workload, list(peers)) for name in chosen}
    for pair in (("heuristic", "tuned"), ("heuristic", "profile"), ("profile", "cudnn")):
        name, rival = (f"oprkit.{each}" for each in pair)
        if {name, rival} <= ours.keys():
            ours[name].rivals.append(rival)
    for label in (label for label in workload.variants if label in options.variants):
        variant = workload.variants[label]()
        for name in (name for name in chosen if name in variant.ours):
            ours[f"oprkit.{name}/{label}"] = Contender(variant.ours[name], variant, [f"oprkit.{name}"])
    return ours | peers


def measure(case: str, contenders: dict[str, Contender], apart: bool) -> dict[str, float]:
    """Microseconds for each contender, after its output has been checked."""
    replays = {}
    for name, contender in contenders.items():
        calls = contender.make_calls()
        error = contender.workload.error(calls[0]())
        if error > MAX_ROW_ERROR:
            raise SystemExit(f"{name} is wrong on {case}: a row is off by {error:.3g}")
        replays[name] = Replay(calls, apart)
    return alternate(replays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("cases", nargs="*", help="default: all of the group")
    parser.add_argument("--algorithms", nargs="+", help="oprkit's, `heuristic`, `tuned` or `profile`; default: all")
    parser.add_argument(
        "--peers", nargs="*", choices=QUICK_PEERS + FLASHINFER_PEERS, default=QUICK_PEERS, help="default: %(default)s"
    )
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=prefill.VARIANTS + decode.VARIANTS,
        default=[],
        help="of the prefill or decode cases",
    )
    parser.add_argument(
        "--apart", action="store_true", help="put a tiny kernel before each call, to part it from the last"
    )
    options = parser.parse_args()
    suite = cases_of(options.group)
    if unknown := set(options.cases) - suite.keys():
        parser.error(f"unknown cases {sorted(unknown)}; {options.group} has {', '.join(suite)}")

    handle = ok.create_handle("cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    if options.apart:
        print("Each time includes a tiny kernel before the call.")
    group, unit = GROUPS[options.group]
    print(f"{'case':20}{'contender':28}{'µs':>9}{unit:>9}   the other's time over ours")
    ratios = defaultdict(list)
    with torch.cuda.stream(torch.cuda.Stream()):
        for case in options.cases or suite:
            contenders = line_up(group.workload(handle, **suite[case]), options)
            times = measure(case, contenders, options.apart)
            for name, time in times.items():
                against = {rival: times[rival] / time for rival in contenders[name].rivals}
                notes = "  ".join(f"{rival} {ratio:.2f}" for rival, ratio in against.items())
                if of_peers := [ratio for rival, ratio in against.items() if rival in options.peers]:
                    against["the best peer"] = min(of_peers)
                for rival, ratio in against.items():
                    ratios[name, rival].append(ratio)
                rate = contenders[name].workload.work / time / 1e6
                print(f"{case:20}{name:28}{time:9.1f}{rate:9.3g}   {notes}", flush=True)
    handle.synchronize()
    for (name, peer), values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{name} against {peer}: geometric mean {mean:.3f}, worst {min(values):.3f}, {len(values)} cases")


if __name__ == "__main__":
    main()
