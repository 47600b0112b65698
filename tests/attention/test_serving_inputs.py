"""What the spec cases cannot say about the serving step's inputs."""

import numpy as np
import pytest
from helpers import assert_close, backward_arguments, each_algorithm, ints, normal, on, reference

import oprkit as ok
from oprkit.testing import OfflineHandle

WINDOW = ok.FusedAttnForward.Param(causal=True, window_left=20)


def paged_step(queries=(3, 1), keys=(70, 50), table=((0, 1, 2, 3, 4), (5, 6, 7, 8, 9))):
    return {
        "q": normal(sum(queries), 4, 64),
        **{name: normal(10, 16, 2, 64, seed=ord(name)) for name in "kv"},
        "cu_seqlens_q": ints(0, *np.cumsum(queries)),
        "seqlens_k": ints(*keys),
        "page_table": ints(*table),
    }


def with_freed_pages(arrays):
    """The windows start at keys 47 and 29."""
    freed = {name: array.copy() for name, array in arrays.items()}
    freed["page_table"][0, :2], freed["page_table"][1, 0] = (-1, 1), 2**31 - 1
    freed["k"][[0, 1, 5]] = freed["v"][[0, 1, 5]] = np.nan
    return freed


def test_pages_behind_the_window_have_no_effect(handle):
    expected, arrays = reference(param=WINDOW, **paged_step()), on(handle, with_freed_pages(paged_step()))
    operator = handle.create_operator("FusedAttn", WINDOW)
    for _ in each_algorithm(operator, **arrays):
        result = operator(**arrays)
        handle.synchronize()
        assert_close(result.out, expected.out)
        assert_close(result.lse, expected.lse)


def test_pages_behind_the_window_get_zero_gradients_and_spoil_none(handle):
    operator, clean = handle.create_operator("FusedAttnBackward", WINDOW), paged_step()
    arguments = backward_arguments(operator, clean, reference(param=WINDOW, **clean), normal(4, 4, 64, seed=1))
    expected, arrays = (
        reference("FusedAttnBackward", WINDOW, **arguments),
        on(handle, arguments | with_freed_pages(clean)),
    )
    for _ in each_algorithm(operator, **arrays):
        result = operator(**arrays)
        handle.synchronize()
        for name in ("dq", "dk", "dv"):
            assert_close(getattr(result, name), getattr(expected, name))
        assert not result.dk.numpy()[[0, 1, 5]].any()


def test_the_page_in_which_a_window_starts_is_still_checked():
    arrays = paged_step(table=((0, 1, -1, 3, 4), (5, 6, 7, 8, 9)))
    with pytest.raises(ok.ArgumentError, match=r"page_table\[0, 2\] is -1"):
        reference(param=WINDOW, **arrays)


@pytest.mark.parametrize(
    ("fields", "draft", "most"),
    [({}, 0, 34), ({"causal": True}, 0, 32), ({}, 2, 32), ({}, 3, 31), ({"causal": True, "window_left": 1}, 0, 32)],
)
def test_a_prefix_may_cover_only_what_every_query_sees(fields, draft, most):
    table = ((0, 1, 2, 3, 4), (0, 1, 7, 8, 9), (-1,) * 5)
    arrays, param = paged_step((3, 1, 0), (34, 50, 0), table), ok.FusedAttnForward.Param(**fields)
    arrays["draft_mask"] = np.ones((3, draft, draft), bool) if draft else None
    promised = reference(param=param, **arrays, shared_prefix=ints(most))
    assert promised.out.numpy().tobytes() == reference(param=param, **arrays).out.numpy().tobytes()
    with pytest.raises(ok.ArgumentError, match=f"sequence 0 share only {most} keys"):
        reference(param=param, **arrays, shared_prefix=ints(most + 1))


@pytest.mark.parametrize(("prefix", "words"), [(-1, "must not be negative"), (48, r"page_table\[1, 2\] is 7")])
def test_a_false_promise_of_a_prefix_is_refused(prefix, words):
    with pytest.raises(ok.ArgumentError, match=words):
        reference(**paged_step(table=((0, 1, 2, 3, 4), (0, 1, 7, 8, 9))), shared_prefix=ints(prefix))


@pytest.mark.parametrize("name", ["k_scale", "v_scale", "draft_mask", "shared_prefix"])
def test_the_backward_pass_refuses_what_is_for_inference(cpu_handle, name):
    operator, arrays = cpu_handle.create_operator("FusedAttnBackward"), paged_step()
    arguments = backward_arguments(operator, arrays, reference(**arrays), arrays["q"])
    for call in (operator, operator.plan):
        with pytest.raises(ok.ArgumentTypeError, match=f"{name} is for inference"):
            call(**arguments, **{name: ints(0)})


def test_an_algorithm_gets_queries_in_fp8_only_if_it_names_that_dtype():
    fp8, handle = ok.QuantizedF8(1), OfflineHandle("sm_80")
    layouts = {name: tensor.layout for name, tensor in on(ok.create_handle("cpu"), paged_step()).items()}
    layouts |= {name: ok.TensorLayout(layouts[name].shape, fp8) for name in "qkv"}
    explanation = handle.create_operator("FusedAttn").explain(**layouts)
    assert (explanation.chosen, explanation["mma"].reason) == ("proxy", "q is qfloat8(1.0), which it does not take")


@pytest.mark.parametrize(("dtype", "step"), [(ok.QuantizedS8(3), 1 / 254), (ok.QuantizedF8(0.01), 1 / 28)], ids=str)
def test_a_scale_a_token_keeps_heads_of_any_size(handle, dtype, step):
    k = normal(6, 2, 64, dtype=ok.float32) * np.float32([0, 1e-9, 1e-3, 1, 1e3, 1e9])[:, None, None]
    arrays = on(handle, {name: np.zeros((2, 4, 2), np.float32) for name in ("k_scale", "v_scale")})
    arrays |= {name: handle.tensor(np.zeros((2, 4, 2, 64), dtype.storage), dtype) for name in ("k_cache", "v_cache")}
    handle.create_operator("KVCacheAppend")(**arrays, **on(handle, {"k": k, "v": -k, "slots": ints(*range(6))}))
    for name, tokens in (("k", k), ("v", -k)):
        scales = arrays[f"{name}_scale"].numpy().reshape(8, 2, 1)[:6]
        real = arrays[f"{name}_cache"].numpy().astype(np.float64).reshape(8, 2, 64)[:6] * scales * dtype.scale
        assert (scales > 0).all()
        assert (np.abs(real - tokens) <= 1.001 * step * np.abs(tokens).max(-1, keepdims=True)).all()


def test_a_merge_may_overwrite_its_first_side(handle):
    arrays = {f"out_{side}": normal(50, 3, 128, seed=ord(side)) for side in "ab"}
    arrays |= {f"lse_{side}": normal(3, 50, dtype=ok.float32, seed=ord(side)) for side in "ab"}
    expected, tensors = reference("MergeAttn", **arrays), on(handle, arrays)
    handle.create_operator("MergeAttn").exec(**tensors, out=tensors["out_a"], lse=tensors["lse_a"])
    assert_close(tensors["out_a"], expected.out)
    assert_close(tensors["lse_a"], expected.lse, 1e-5)


def test_tuning_makes_up_valid_scales_slots_and_prefixes(cpu_handle):
    cache, scales = ok.TensorLayout((10, 16, 2, 64), ok.QuantizedS8(1)), ok.TensorLayout((2,), ok.float32)
    step = {name: tensor.layout for name, tensor in on(cpu_handle, paged_step() | {"shared_prefix": ints(0)}).items()}
    tuning = cpu_handle.create_operator("FusedAttn").tune(**step | {"k": cache, "k_scale": scales}, remember=False)
    assert {trial.policy.algo for trial in tuning.trials} == {"naive", "proxy"}
    new, slots = ok.TensorLayout((200, 2, 64), ok.float16), ok.TensorLayout((200,), ok.int64)
    append = {"k": new, "v": new, "k_cache": cache, "v_cache": cache, "v_scale": scales, "slots": slots}
    assert cpu_handle.create_operator("KVCacheAppend").tune(**append, remember=False).trials
