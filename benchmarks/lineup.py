"""The groups, their cases, and who runs in each."""

from argparse import Namespace
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import backward
import between_convs
import conv
import decode
import dense_masks
import drop_in
import layer
import mla
import mla_prefill
import prefill
import relayout
import rules
import step
import torch
import training
import yaml
from checkout import import_checkout
from timing import Call, Workload

import oprkit as ok

GROUPS = {
    "prefill": (prefill.workload, "TFLOP/s"),
    "backward": (backward.workload, "TFLOP/s"),
    "decode": (decode.workload, "TB/s"),
    "step": (step.workload, "TB/s"),
    "mla": (mla.workload, "TB/s"),
    "more-mla": (mla.workload, "TB/s"),
    "mla-prefill": (mla_prefill.workload, "TFLOP/s"),
    "rules": (partial(rules.workload, False), "TFLOP/s"),
    "rules-backward": (partial(rules.workload, True), "TFLOP/s"),
    "more-rules": (partial(rules.workload, False), "TFLOP/s"),
    "more-rules-backward": (partial(rules.workload, True), "TFLOP/s"),
    "dense-masks": (dense_masks.workload, "TFLOP/s"),
    "sdpa": (partial(drop_in.workload, False), "TFLOP/s"),
    "sdpa-training": (partial(drop_in.workload, True), "TFLOP/s"),
    "layer": (layer.workload, "TFLOP/s"),
    "training": (training.workload, "TFLOP/s"),
    "conv": (partial(conv.workload, torch.int8, conv.ZERO_POINT), "TOP/s"),
    "conv-symmetric": (partial(conv.workload, torch.int8, 0), "TOP/s"),
    "conv-grouped": (partial(conv.workload, torch.int8, conv.ZERO_POINT), "TOP/s"),
    "more-conv": (partial(conv.workload, torch.int8, conv.ZERO_POINT), "TOP/s"),
    "conv16": (partial(conv.workload, torch.half, 0), "TFLOP/s"),
    "more-conv16": (partial(conv.workload, torch.half, 0), "TFLOP/s"),
    "between-convs": (between_convs.workload, "TB/s"),
    "relayout": (relayout.workload, "TB/s"),
}
VARIANTS = prefill.VARIANTS + decode.VARIANTS + step.VARIANTS + mla.VARIANTS
DEFAULT_PEERS = ["cudnn", "cudnn-int8", "cudnn-fp16", "cudnn-no-epilogue", "copy", "fa2", "module", "composed", "sdpa"]
# These compile for up to minutes on first use.
COMPILED_PEERS = ["flashinfer-fa3", "flashinfer", "xqa", "flex"]
PEERS = [*DEFAULT_PEERS, "fa3", "fa3-planned", "fa3-deterministic", "flashmla", "efficient", *COMPILED_PEERS]

_OWN_RIVALS = (("heuristic", "tuned"), ("heuristic", "profile"), ("profile", "cudnn"), ("functions", "built-in"))


class Contender(NamedTuple):
    make_calls: Callable[[], list[Call]]
    workload: Workload
    rivals: list[str]
    """Those whose times are shown over its own."""


def cases_of(group: str) -> dict[str, dict[str, Any]]:
    suite = yaml.safe_load(Path(__file__).with_name("suite.yaml").read_text())
    suite["backward"] = {name: case for name, case in suite["prefill"].items() if "min_len" not in case}
    suite["conv-grouped"] = {name: case for name, case in suite["conv16"].items() if "groups" in case}
    suite["conv16"], suite["conv-symmetric"] = suite["conv"] | suite["conv16"], suite["conv"]
    suite["more-conv16"] = suite["more-conv"]
    for name in ("rules", "more-rules", "dense-masks"):
        suite[name] = {label: {"rule": label} | case for label, case in suite[name].items()}
    return suite["layer" if group == "training" else group.removesuffix("-backward").removesuffix("-training")]


@cache
def _handle(checkout: Path | None) -> ok.Handle:
    return (import_checkout(checkout) if checkout else ok).create_handle("cuda")


def line_up(case: str, options: Namespace) -> dict[str, Contender]:
    torch.manual_seed(0)
    workload = GROUPS[options.group][0](**options.cases[case])

    @cache
    def algorithms(checkout: Path | None) -> Any:
        return workload.ours(_handle(checkout))

    def calls(checkout: Path | None, name: str) -> list[Call]:
        return algorithms(checkout).calls(name)

    peers = {name: Contender(make, workload, []) for name, make in workload.peers.items() if name in options.peers}
    chosen, ours = options.algorithms or algorithms(None).names(), {}
    for name in chosen:
        ours[f"oprkit.{name}"] = Contender(partial(calls, None, name), workload, list(peers))
        if options.baseline:
            ours[f"baseline.{name}"] = Contender(partial(calls, options.baseline, name), workload, [])
            ours[f"oprkit.{name}"].rivals.append(f"baseline.{name}")
    for name, rival in _OWN_RIVALS:
        if name in chosen:
            ours[f"oprkit.{name}"].rivals.append(f"oprkit.{rival}")
    for label in (label for label in workload.variants if label in options.variants):
        variant = workload.variants[label]()
        offered = variant.ours(_handle(None))
        for name in (name for name in options.algorithms or offered.names() if name in chosen):
            ours[f"oprkit.{name}/{label}"] = Contender(partial(offered.calls, name), variant, [f"oprkit.{name}"])
    return {
        name: contender
        for name, contender in (ours | peers).items()
        if not any(fnmatchcase(f"{name}:{case}", pattern) for pattern in options.skip)
    }
