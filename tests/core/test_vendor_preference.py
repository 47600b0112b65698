"""On sm_100 and sm_103 the heuristic prefers cuDNN for large problems. Here cuDNN is a mock that takes everything."""

import warnings
from dataclasses import replace
from unittest.mock import MagicMock, Mock

import pytest
from recording_gpu import RecordingGpu

import oprkit as ok
from oprkit.algos.toolkit import cudnn_library
from oprkit.handle.registry import registry
from oprkit.opr.core import dispatch
from oprkit.opr.core.slow_plans import SHAPES_TO_WARN
from oprkit.testing.gpus import GPUS

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
L, INT8 = ok.TensorLayout, ok.QuantizedS8(1)


@pytest.fixture
def cudnn(monkeypatch):
    mock = MagicMock(__version__="1.35.1", **{"backend_version.return_value": 92200})
    graph = mock.pygraph.return_value
    graph.sdpa.return_value, graph.sdpa_backward.return_value = (Mock(),) * 2, (Mock(),) * 3
    graph.get_workspace_size.return_value = 8 << 20
    for module in (cudnn_library, ok.algos.attention.forward.cudnn_graph, ok.algos.conv.conv_bias.cudnn):
        monkeypatch.setattr(module, "frontend", lambda: mock)
    monkeypatch.setattr(cudnn_library, "check_installation", lambda: True)
    for name in ("context_of", "gc"):
        monkeypatch.setattr(cudnn_library, name, Mock())
    return mock


@pytest.fixture
def b200(monkeypatch, cache, cudnn):
    gpu = RecordingGpu(monkeypatch)
    gpu.gpu = GPUS["sm_100"]
    for operator in ("FusedAttn", "FusedAttnBackward", "ConvBias"):
        monkeypatch.setattr(type(algorithm_of(operator)), "is_supported", lambda *_: True)
    return gpu


def algorithm_of(operator):
    return next(each for each in registry.algorithms(registry.operator(operator), "cuda") if each.name == "cudnn")


def forward(queries=4096, keys=None, batch=1, dtype=ok.bfloat16):
    """275 GFLOP as it stands."""
    return {"q": L((batch, queries, 32, 128), dtype), **dict.fromkeys("kv", L((batch, keys or queries, 8, 128), dtype))}


def backward(tokens=4096):
    layouts = forward(tokens)
    return layouts | {"diff": layouts["q"], "out": layouts["q"], "lse": L((1, 32, tokens), ok.float32)}


def chosen(gpu, name, layouts, **param):
    operator = gpu.create_operator(name, **param)
    plan, explanation = operator.plan(**layouts), operator.explain(**layouts)
    assert plan.algorithm == explanation.chosen == next(x.name for x in explanation if x.info and not x.reason)
    assert ok.Attribute.REPRODUCIBLE in plan.attribute
    return plan.algorithm


def plans(cudnn):
    return cudnn.pygraph.return_value.build_plans.call_count


@pytest.mark.parametrize(("sm", "expected"), [(80, "mma"), (90, "wgmma"), (100, "cudnn"), (103, "cudnn"), (120, "mma")])
def test_only_gpus_with_unreached_tensor_cores_prefer_it(b200, sm, expected):
    b200.gpu = replace(b200.gpu, sm=sm)
    assert chosen(b200, "FusedAttn", forward()) == chosen(b200, "FusedAttnBackward", backward()) == expected


@pytest.mark.parametrize(
    ("layouts", "param", "is_preferred"),
    [
        (forward(2560), {}, True),
        (forward(2432), {}, False),
        (forward(2560), {"causal": True}, False),
        (forward(3584), {"causal": True}, True),
        (forward(8192), {"causal": True, "window_left": 255}, False),
        (forward(512, 32768), {"causal": True}, True),
        (forward(512, 32768), {"causal": True, "alignment": "TOP_LEFT"}, False),
        (forward(1, 65536, batch=256), {}, False),
        (forward(65536, 77, batch=8), {}, False),
        (forward(dtype=ok.float32), {}, False),
        (forward(), {"softcap": 30.0}, False),
        (forward() | {"seqlens_k": L((1,), ok.int32)}, {}, False),
    ],
)
def test_attention_must_be_large_and_of_fixed_lengths(b200, cudnn, layouts, param, is_preferred):
    b200.create_operator("FusedAttn", **param).plan(**layouts)
    assert plans(cudnn) == is_preferred
    assert (chosen(b200, "FusedAttn", layouts, **param) == "cudnn") == is_preferred


def test_the_backward_pass_is_preferred_only_in_a_deterministic_form_with_a_linear_workspace(b200, cudnn):
    graph = cudnn.pygraph.return_value
    assert [chosen(b200, "FusedAttnBackward", backward(tokens)) for tokens in (1536, 1664)] == ["mma", "cudnn"]
    assert graph.sdpa_backward.call_args.kwargs["use_deterministic_algorithm"]
    summed = backward() | {"diff": L(backward()["diff"].shape, ok.bfloat16, (0, 0, 0, 0))}
    assert chosen(b200, "FusedAttnBackward", summed) == "cudnn"

    graph.get_workspace_size.return_value = 2 * 32 * 8192**2
    assert chosen(b200, "FusedAttnBackward", backward(8192)) == "mma"
    cudnn.backend_version.return_value = 91700
    assert chosen(b200, "FusedAttnBackward", backward(2048)) == "mma"
    older = b200.create_operator("FusedAttnBackward").explain(**backward(2048))["cudnn"]
    assert older.status == "available" and ok.Attribute.REPRODUCIBLE not in older.info.attribute
    assert "use_deterministic_algorithm" not in graph.sdpa_backward.call_args.kwargs


@pytest.mark.parametrize(
    ("batch", "channels", "taps", "dtype", "format", "is_preferred"),
    [
        (512, 256, 3, ok.float16, "NHWC", True),
        (256, 256, 3, ok.float16, "NHWC", False),
        (512, 256, 3, INT8, "NHWC", False),
        (2048, 256, 3, INT8, "NHWC", True),
        (2048, 256, 3, INT8, "NCHW", False),
        (2048, 256, 3, ok.float32, "NHWC", False),
        (65536, 256, 1, INT8, "NHWC", False),  # the second pass costs more than the products save
    ],
    ids=str,
)
def test_a_convolution_must_be_large_and_deep(b200, batch, channels, taps, dtype, format, is_preferred):
    def layout(count, side):
        return L((count, side, side, channels) if format == "NHWC" else (count, channels, side, side), dtype)

    operator = b200.create_operator("ConvBias", format=format, pad_h=taps // 2, pad_w=taps // 2)
    layouts = {"src": layout(batch, 14), "filter": layout(channels, taps), "dst": dtype}
    args = operator.make_args(b200, operator.param, layouts)
    assert algorithm_of("ConvBias").goes_before(args) == ("mma" if is_preferred else None)
    assert not is_preferred or operator.plan(**layouts).algorithm == "cudnn"


@pytest.mark.parametrize("excluded", [ok.Attribute.SLOW_TO_PLAN, ok.Attribute.ACCURACY_DEPEND_ON_BATCH], ids=str)
def test_an_excluded_cudnn_builds_no_plan(b200, cudnn, excluded):
    b200.negative_attr = excluded
    assert b200.create_operator("FusedAttn").plan(**forward()).algorithm == "mma"
    assert not plans(cudnn)
    assert b200.create_operator("FusedAttn").explain(**forward())["cudnn"].reason == f"it is {excluded}"


def test_where_it_ranks_first_anyway_slow_plans_can_be_excluded_too(b200, cudnn):
    b200.negative_attr, image = ok.Attribute.SLOW_TO_PLAN, L((2, 8, 8, 8), ok.float32)
    assert b200.create_operator("ConvBias").plan(image, image).algorithm == "simt"
    assert not plans(cudnn)


@pytest.mark.parametrize("limit", [None, 0])
def test_ever_new_lengths_warn_once_even_if_their_plans_are_not_used(b200, limit):
    b200.workspace_limit_in_bytes, operator = limit, b200.create_operator("FusedAttn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in range(1, SHAPES_TO_WARN + 3):
            for _ in range(2):
                operator.get_workspace_in_bytes(**forward(4096 + count))
            assert len(caught) == (count >= SHAPES_TO_WARN)
    assert "planned 8 shapes on cudnn" in str(caught[0].message) and "SLOW_TO_PLAN" in str(caught[0].message)


def test_neither_a_pin_nor_a_models_layers_warn(b200):
    pinned = b200.create_operator("FusedAttn")
    pinned.execution_policy = "cudnn"
    for count in range(1, 2 * SHAPES_TO_WARN):
        pinned.plan(**forward(4096 + count))
        layer = dict.fromkeys("qkv", L((1, 16384, count, 128), ok.float16))
        assert b200.create_operator("FusedAttn").plan(**layer).algorithm == "cudnn"


@pytest.mark.parametrize(
    ("name", "layouts", "words"),
    [
        ("FusedAttn", forward(), "runs mma.* for want of workspace; cudnn is faster"),
        ("FusedAttnBackward", backward(), "runs mma.* for want of workspace; cudnn is faster"),
        ("FusedAttn", forward() | {"q": L((1, 4096, 32, 128), ok.bfloat16, alignment=2)}, "padded on slower parts"),
    ],
    ids=["forward", "backward", "as-a-part"],
)
def test_a_workspace_that_served_mma_still_serves(b200, cudnn, name, layouts, words):
    operator = b200.create_operator(name)
    b200.negative_attr = ok.Attribute.SLOW_TO_PLAN
    own = operator.plan(**layouts)
    b200.negative_attr = ok.Attribute.DEFAULT
    cudnn.pygraph.return_value.get_workspace_size.return_value = own.workspace_in_bytes + 4096
    tensors = {name: b200.place(layout) for name, layout in own.layouts.items()}
    tensors["workspace"] = b200.alloc_workspace(own.workspace_in_bytes)
    expected = b200.recorded(own.bind(**tensors))
    with pytest.warns(UserWarning, match=words):
        assert b200.recorded(lambda: operator.exec(**tensors)) == expected
    assert b200.recorded(operator.plan(**layouts).bind(**tensors)) == expected


def test_small_problems_are_still_replayed_and_a_large_one_leaves_their_trace(b200, cudnn, monkeypatch):
    full_calls, runner, operator = [], dispatch.runner, b200.create_operator("FusedAttn", causal=True)
    monkeypatch.setattr(dispatch, "runner", lambda *arguments: full_calls.append(1) or runner(*arguments))
    for tokens in (*range(300, 340), 4096):
        operator(**{name: b200.place(layout) for name, layout in forward(tokens).items()})
    assert len(full_calls) <= 6
    assert plans(cudnn) == cudnn.pygraph.return_value.execute.call_count == 1
