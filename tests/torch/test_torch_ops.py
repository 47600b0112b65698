"""The custom ops, and torch's machinery around them."""

import contextlib

import pytest
import torch
from helpers import layer_param
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch_helpers import Recorded, plain_attention, plain_weights
from torch_layer import layer

import oprkit as ok
import oprkit.torch as okt


def calls(make):
    q, k, v = make(2, 5, 4, 16), make(2, 9, 2, 16), make(2, 9, 2, 16)
    param, data = layer_param(16, attn_prob=0.2), [each.detach() for each in (q, k, v)]
    packed = {"cu_seqlens_q": make.ints(0, 2, 5), "cu_seqlens_k": make.ints(0, 6, 9), "max_seqlen_q": 3}
    bias, sinks, weights = make(4, 5, 9), make(4).float(), make(param.weight_count()) / 4
    int8 = (30 * data[1]).char()
    return {
        "attention": lambda: okt.attention(q, k, v, bias, causal=True, dropout_prob=0.1),
        "packed": lambda: okt.attention(q[0], k[0], v[0], **packed, sinks=sinks),
        "weights": lambda: okt.attention_weights(q, k, bias[0], softcap=3.0),
        "decode": lambda: okt.decode_attention(
            data[0][:, :1], *data[1:], make.ints(3, 8), *(x[:, :1] + 1 for x in data[1:])
        ),
        "layer": lambda: okt.multi_head_attention(q[:, :, 0], qkvo_weight_bias=weights, param=param),
        "conv": lambda: okt.conv_bias(data[1], data[2][..., :3], padding=(1, 0), nonline_mode="RELU"),
        "int8": lambda: okt.conv_bias(int8, int8[..., :3], src_scale=0.1, filter_scale=0.1, dst_scale=9.0),
    }


NAMES = ["attention", "packed", "weights", "decode", "layer", "conv", "int8"]


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(make, name):
    with Recorded() as recorded:
        out = calls(make)[name]()
        if out.requires_grad:
            out.sum().backward()
    assert len(recorded.calls) == 1 + (name in ("attention", "packed", "layer"))
    for op, args in recorded.calls:
        needs_grad = "backward" not in op.name()
        leaves = [
            x.detach().clone().requires_grad_(x.requires_grad and needs_grad) if torch.is_tensor(x) else x for x in args
        ]
        if "multi_head" in op.name() and needs_grad:
            # The gaps between the pieces of its reserve space are never written, so two runs differ there.
            torch.library.opcheck(
                op, leaves, test_utils=("test_schema", "test_autograd_registration", "test_faketensor")
            )
        else:
            torch.library.opcheck(op, leaves)


@pytest.mark.parametrize("name", NAMES)
def test_compile_has_no_graph_break_and_the_same_result(make, name):
    function, results = calls(make)[name], []
    torch.compiler.reset()
    for each in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(each())
    assert torch.equal(*results)


def test_inductor_compiles_both_passes_for_any_length(make):
    def ours(q, k, v):
        return okt.attention(q * 2, k, v, causal=True) + q

    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    for length in (7, 12):
        with torch.compiler.set_stance("default" if length == 7 else "fail_on_recompile"):
            tensors = [make(2, length, 4, 16) for _ in range(3)]
            make.assert_same_function(compiled, lambda q, k, v: plain_attention(q * 2, k, v, causal=True) + q, *tensors)


@pytest.mark.parametrize("queries", [1, 6])
def test_gradients_reach_the_bias_and_the_sinks_from_out_lse_and_weights(make, queries):
    def ours(q, k, v, bias, sinks):
        options = {"causal": True, "window_left": 4, "softcap": 3.0, "sinks": sinks.float()}
        out, lse = okt.attention(q, k, v, bias, **options, return_lse=True)
        return out, okt.attention_weights(q, k, bias, **options), (options["sinks"][:, None] - lse).exp()

    def theirs(q, k, v, bias, sinks):
        options = {"causal": True, "window": (4, -1), "softcap": 3.0, "sinks": sinks}
        weights = plain_weights(q, k, bias, **options)
        return plain_attention(q, k, v, bias, **options), weights, 1 - weights.sum(-1)

    tensors = (make(2, queries, 4, 16), make(2, 9, 2, 16), make(2, 9, 2, 16), make(4, 1, 9), make(4))
    make.assert_same_function(ours, theirs, *tensors)


def test_the_layer_gives_gradients_in_inference_mode_without_dropout(make):
    param = layer_param(16, tensor_combination_type="ONLY_BIASKV", reslink=True)
    evaluating = layer_param(16, tensor_combination_type="ONLY_BIASKV", reslink=True, training=False, attn_prob=0.5)
    names = ("queries", "keys", "values", "qkvo_weight_bias", "bias_k", "bias_v")
    weights = (make(param.weight_count()) / 4).detach().requires_grad_()
    make.assert_same_function(
        lambda *tensors: okt.multi_head_attention(**dict(zip(names, tensors, strict=True)), param=evaluating),
        lambda *tensors: layer(param, dict(zip(names, tensors, strict=True))),
        *(make(2, 5, 16), make(2, 7, 16), make(2, 7, 16), weights, make(1, 1, 16), make(1, 1, 16)),
    )


def test_autocast_computes_in_its_dtype_and_returns_float32_gradients(make):
    q = make(2, 5, 2, 16).detach().float().requires_grad_()
    with torch.autocast(q.device.type, torch.bfloat16):
        out = okt.attention(q, q.bfloat16(), q)
    assert torch.equal(out, okt.attention(*[q.bfloat16()] * 3))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_follows_the_seed_also_through_a_checkpoint(make, reentrant):
    def gradient(seed, wrap):
        torch.manual_seed(seed)
        q.grad = None
        wrap(lambda x: okt.attention(x, x, x, dropout_prob=0.5).square(), q).sum().backward()
        return q.grad

    q = make(2, 9, 2, 16)
    direct = gradient(1, lambda function, x: function(x))
    assert torch.equal(direct, gradient(1, lambda function, x: checkpoint(function, x, use_reentrant=reentrant)))
    assert not torch.equal(direct, gradient(2, lambda function, x: function(x)))


def assert_backward_uses_the_same_masks(make, outs, q, v):
    total = sum(each.float().sum(1) for each in outs)
    _, dv = torch.autograd.grad(total.sum(), (q, v))
    # The outputs are linear in v, so this holds only under the same masks.
    torch.testing.assert_close((dv.float() * v).sum(1), total, rtol=0, atol=40 * make.tolerance)


@pytest.mark.parametrize("budget", [1, 0.5, 0])
def test_compiled_dropout_keeps_its_mask_for_the_backward_pass_under_any_memory_budget(make, budget):
    def attend_twice(q, v):
        return [okt.attention(q.sin(), q.cos(), v, dropout_prob=0.5) * 2 for _ in range(2)]

    q, v = make(1, 16, 1, 16), make(1, 16, 1, 16)
    torch._dynamo.reset()
    options = {"mode": "reduce-overhead"} if q.is_cuda else {"backend": "aot_eager"}
    compiled, drawn = torch.compile(attend_twice, fullgraph=True, **options), set()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        for _ in range(4):  # on a GPU, the later ones are replays of a graph
            outs = compiled(q, v)
            drawn |= {each.detach().cpu().numpy().tobytes() for each in outs}
            assert_backward_uses_the_same_masks(make, outs, q, v)
    assert len(drawn) == 8


def test_compiled_dropout_keeps_its_mask_under_the_budget_of_a_region(make):
    # Older releases of torch have no regions, and the same must hold without one.
    region = getattr(torch.autograd.graph, "region_activation_memory_budget", contextlib.nullcontext)

    def attend(q, v):
        with region(0.0):
            return okt.attention(q.sin(), q.cos(), v, dropout_prob=0.5) * 2

    q, v = make(1, 16, 1, 16), make(1, 16, 1, 16)
    torch.compiler.reset()
    out = torch.compile(attend, fullgraph=True, backend="aot_eager")(q, v)
    assert_backward_uses_the_same_masks(make, [out], q, v)


@pytest.mark.parametrize("budget", [1, 0])
def test_a_seed_repeats_compiled_dropout(make, budget):
    q, results = make(1, 16, 1, 16), []
    torch.compiler.reset()
    compiled = torch.compile(lambda q: okt.attention(q, q, q, dropout_prob=0.5), fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        for seed in (1, 2, 1):
            torch.manual_seed(seed)
            results.append(compiled(q))
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


def test_capturing_dropout_that_draws_on_the_host_is_refused(cuda_handle):
    q = torch.randn(1, 16, 1, 16, dtype=torch.float16, device="cuda", requires_grad=True)
    torch.compiler.reset()
    compiled = torch.compile(lambda q: okt.attention(q, q, q, dropout_prob=0.5), fullgraph=True, backend="aot_eager")
    with torch._functorch.config.patch(activation_memory_budget=0):
        compiled(q)
        with pytest.raises(ok.UnsupportedError, match="repeat one mask"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            compiled(q)


def test_compiled_dropout_in_a_frozen_layer_under_a_trained_one(make):
    def loss(q, weight):
        return (okt.attention(q, q, q, dropout_prob=0.5) * weight).sum()

    q, weight, gradients = make(1, 16, 1, 16).detach(), make(16), []
    torch.compiler.reset()
    for each in (loss, torch.compile(loss, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        gradients += torch.autograd.grad(each(q, weight), weight)
    assert torch.equal(*gradients)


def test_a_training_step_in_a_cuda_graph_follows_new_data_and_draws_afresh(cuda_handle):
    def step():
        out = okt.attention(q, q, q, causal=True)
        return torch.autograd.grad(out.square().sum(), q)[0], okt.attention(q, q, q, dropout_prob=0.5).detach()

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        q = torch.randn(2, 70, 2, 64, device="cuda", dtype=torch.half, requires_grad=True)
        step()
        with torch.cuda.graph(graph, stream=stream):
            gradient, dropped = step()
        q.data.normal_()
        replays = [(graph.replay(), dropped.clone())[1] for _ in range(2)]
        assert torch.equal(gradient, step()[0])
        assert not torch.equal(*replays)


def test_decoding_under_autocast_marks_its_caches_as_changed(make):
    q, caches = make(1, 1, 2, 16, grad=False).float(), [make(1, 4, 2, 16, grad=False).bfloat16() for _ in range(2)]
    with torch.autocast(q.device.type, torch.bfloat16):
        assert okt.decode_attention(q, *caches, make.ints(2), q, q).dtype == torch.bfloat16
    assert [cache._version for cache in caches] == [1, 1]


def test_what_has_no_gradient_says_so(make):
    q = make(1, 1, 2, 16)
    with pytest.raises(ok.UnsupportedError, match="alibi_slopes has no gradient"):
        okt.attention(q, q, q, alibi_slopes=make(2).float()).sum().backward()
    with pytest.raises(ok.UnsupportedError, match="forward-mode"):
        torch.func.jvp(lambda x: okt.attention(x, x, x), (q,), (q,))
    with pytest.raises(RuntimeError, match="autograd"):
        okt.conv_bias(q, q).sum().backward()


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_may_recompute_under_a_mode_that_the_first_pass_lacked(make, watched):
    q, k, v = inputs = [make(2, 8, 8, 16) for _ in range(3)]  # as many heads as tokens, so no shape shows a mix-up
    expected = torch.autograd.grad(okt.scaled_dot_product_attention(q, k, v).square().sum(), inputs)
    with Recorded() if watched == "forward" else contextlib.nullcontext():
        loss = checkpoint(okt.scaled_dot_product_attention, q, k, v, use_reentrant=False).square().sum()
    with Recorded() if watched == "backward" else contextlib.nullcontext():
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)


@pytest.mark.parametrize("grad", [False, True])
def test_a_trace_before_dispatch_sees_the_op(make, grad):
    graph = make_fx(lambda q: okt.attention(q, q, q), pre_dispatch=True)(make(1, 4, 1, 16, grad=grad))
    assert "oprkit.attention" in graph.code


def test_lazy_zeros_and_negations_have_their_gradients(make):
    q = make(1, 4, 1, 16)
    assert not torch.autograd.grad(okt.attention(q, q, q).sgn().sum(), q)[0].any()
    diff = make(1, 4, 1, 16, grad=False)
    lazy, plain = (torch.autograd.grad(okt.attention(q, q, q), q, each) for each in (diff._neg_view(), -diff))
    torch.testing.assert_close(lazy, plain)
    torch.testing.assert_close(okt.attention(q._neg_view(), q, q), okt.attention(-q, q, q))


def test_a_tensor_whose_storage_was_freed_is_refused(make):
    q, freed = (make(1, 4, 1, 16, grad=False) for _ in range(2))
    for _ in range(3):  # so that its signature is known
        okt.attention(q, q, make(1, 4, 1, 16, grad=False))
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="has no memory"):
        okt.attention(q, q, freed)
