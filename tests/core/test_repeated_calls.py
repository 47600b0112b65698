"""Calls that come again, come from several threads, or never stop coming."""

import gc
import logging
import random
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import assert_close, ints, normal, on, qkv, reference

import oprkit as ok
from oprkit.algos.attention.forward.naive import NaiveFusedAttn
from oprkit.opr.core import dispatch, memos
from oprkit.testing import load_specs
from oprkit.testing.guarded import GuardedTensor


def test_a_repeated_exec_sees_every_change(handle):
    operator, src = (
        handle.create_operator("Softmax"),
        torch.tensor(normal(4, 4, dtype=ok.float32), device=str(handle.device)),
    )
    dst = torch.empty_like(src)

    def check(source):
        for _ in range(2):
            operator.exec(source, dst)
            assert_close(dst.cpu(), source.softmax(operator.param.axis).cpu(), 1e-6)

    for source in (src, src.mul_(2), src.T, src.t_(), src.clone()):
        check(source)
    operator.param = replace(operator.param, axis=0)
    check(src)
    with pytest.raises(ok.ArgumentTypeError, match="negated"):
        operator.exec(src._neg_view(), dst)
    handle.negative_attr = ok.Attribute.REPRODUCIBLE
    with pytest.raises(ok.NoAlgorithmError):
        operator.exec(src, dst)


def test_a_repeated_exec_follows_a_new_policy_and_checks_values_again(cpu_handle):
    operator, arrays = cpu_handle.create_operator("FusedAttn"), qkv() | {"seqlens_k": ints(7, 7)}
    arrays["out"] = np.empty_like(arrays["q"])
    operator.exec(**arrays)
    arrays["seqlens_k"][1] = 8
    with pytest.raises(ok.ArgumentError, match="the length 8"):
        operator.exec(**arrays)
    operator.execution_policy = "proxy"
    with pytest.raises(ok.WorkspaceError):
        operator.exec(**arrays)


def test_exec_keeps_no_array_alive(cpu_handle):
    operator, arrays = cpu_handle.create_operator("FusedAttn"), qkv()
    operator.execution_policy = "proxy"
    arrays |= {"out": np.empty_like(arrays["q"]), "workspace": np.empty(1 << 20, np.uint8)}
    operator.exec(**arrays)
    watched = list(map(weakref.ref, arrays.values()))
    arrays.clear()
    assert not any(each() is not None for each in watched)


def test_a_repeated_exec_follows_the_current_stream(cuda_handle):
    operator, src, dst = (
        cuda_handle.create_operator("Relayout"),
        torch.zeros(8, device="cuda"),
        torch.ones(8, device="cuda"),
    )
    operator.exec(src, dst)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        operator.exec(src.add_(5), dst)
        assert dst.tolist() == [5] * 8


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("strategy", list(ok.Strategy), ids=lambda strategy: strategy.name)
def test_handles_on_separate_threads_and_streams_work_at_once(handle, strategy):
    def work(index):
        is_gpu = handle.device.kind == "cuda"
        own = ok.create_handle(handle.device, stream=torch.cuda.Stream() if is_gpu else None)
        own.strategy, arrays = strategy, qkv(2, 20 + 40 * index, 150 + index)
        operator, inputs = own.create_operator("FusedAttn", causal=True), on(own, arrays)
        outs = [operator(**inputs).out for _ in range(200 if is_gpu else 3)]
        own.synchronize()
        expected = reference(param=operator.param, **arrays).out
        for out in outs[::-20]:
            assert_close(out, expected)
        return index

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*for want of workspace")
def test_10_000_calls_with_changing_lengths_leave_memory_flat(handle, monkeypatch):
    for module in (memos, dispatch):
        monkeypatch.setattr(module, "_KEPT", 500)  # so that they are full well before the half
    handle = ok.create_handle(handle.device)
    operator, data = handle.create_operator("FusedAttn"), on(handle, qkv(1, 100, 100, 1, 8))
    if handle.device.kind == "cpu":  # its arithmetic keeps nothing, and is most of the time
        monkeypatch.setattr(NaiveFusedAttn, "compute", lambda *arguments: None)
    out, blocks, free = handle.empty(data["q"].layout), [], []
    for half in (range(1, 51), range(51, 101)):
        for keys in half:
            for queries in range(1, 101):
                operator.exec(data["q"][:, :queries], data["k"][:, :keys], data["v"][:, :keys], out=out[:, :queries])
        gc.collect()
        blocks.append(sys.getallocatedblocks())
        free.append(handle.device.kind == "cuda" and sys.modules["cupy"].get_default_memory_pool().total_bytes())
    assert blocks[1] - blocks[0] < 2500
    assert free[0] == free[1]


def test_each_new_choice_is_logged_once(cpu_handle, caplog):
    with caplog.at_level(logging.INFO, "oprkit"):
        for _ in range(3):
            cpu_handle.create_operator("Softmax")(np.ones(3, np.float32))
    (record,) = caplog.records
    assert record.getMessage().startswith("chose naive (heuristic) for SoftmaxForward() on cpu: src=float32[3]")


MOVED = r"Attn(Forward|Backward)?-(everything-float16|dropout-packed|dense-float16-128-True|gaps|reversed|paged-int8)$"
MOVED += r"|dbias-packed|DecodeAttn-plain-paged|ConvBias\w+-(rgb-stem|many-tiles)|Backward-self-float16"


@pytest.mark.parametrize("case", [case for case in load_specs() if re.search(MOVED, str(case))], ids=str)
def test_exec_at_new_addresses_equals_a_fresh_bind(cuda_handle, case):
    def place(operator):
        arguments = case.arguments()
        tensors = {
            name: GuardedTensor(
                cuda_handle, layout, 0, arguments[name].numpy() if name not in operator.outputs else None
            )
            for name, layout in operator.deduce_layout(**case.layouts()).items()
            if layout and layout.size
        }
        workspace = cuda_handle.alloc_workspace(operator.get_workspace_in_bytes(**case.layouts()))
        return tensors, {name: each.tensor for name, each in tensors.items()} | {"workspace": workspace}

    moving, binding = (cuda_handle.create_operator(case.operator, **case.param) for _ in range(2))
    places = [(place(moving), place(binding)) for _ in range(3)]
    for (_, first), (_, second) in places:
        moving.exec(**first)
        binding.plan(**case.layouts()).bind(**second)()
    for (moved, _), (bound, _) in places:
        for name in moved.keys() - {"othr_reservespace"}:
            assert moved[name].inspect().values.tobytes() == bound[name].inspect().values.tobytes(), name


@pytest.mark.parametrize("queries", [None, 1], ids=["prefill", "one query"])
def test_replayed_sizes_and_scales_give_the_bits_of_a_fresh_plan(cuda_handle, queries):
    draw = random.Random(0)
    for _ in range(60):
        batch, keys, scale = draw.randint(1, 5), draw.randint(2, 900), draw.uniform(0.05, 0.3)
        q, k, v = (torch.randn(batch, n, 2, 64, device="cuda").half() for n in (queries or keys, keys, keys))
        plan = cuda_handle.create_operator("FusedAttn", causal=True, scale=scale).plan(q, k, v, lse=None)
        out, workspace = torch.empty_like(q), torch.empty(plan.workspace_in_bytes, dtype=torch.uint8, device="cuda")
        plan.bind(q, k, v, out=out, workspace=workspace)()
        assert torch.equal(ok.functional.attention(q, k, v, causal=True, scale=scale), out)
    assert plan.algorithm == "split_kv" or not queries


def test_a_moved_step_is_not_bound_again_and_still_refuses_an_overlap(cuda_handle, monkeypatch):
    operator, memory = cuda_handle.create_operator("FusedAttn"), torch.randn(5, 2, 64, 2, 64, device="cuda").half()
    for out in (memory[3], torch.empty_like(memory[3])):
        operator.exec(*memory[:3], out=out)
    with monkeypatch.context() as patch:
        patch.setattr(dispatch.Dispatcher, "_bind", None)
        operator.exec(*memory[:3], out=memory[4])
    assert torch.equal(memory[3], memory[4])
    with pytest.raises(ok.ArgumentError, match="out overlaps"):
        operator.exec(*memory[:3], out=memory.flatten(0, 1)[5:7])
