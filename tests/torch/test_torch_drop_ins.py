"""scaled_dot_product_attention and MultiheadAttention, against torch's own."""

import copy
import inspect

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch_helpers import in_float64, results_and_gradients

import oprkit as ok
import oprkit.torch as okt

SDPA = torch.nn.functional.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 5, 16), (2, 4, 9, 16), (2, 4, 9, 8)], {"is_causal": True}),
        ([(2, 4, 9, 16), (2, 2, 5, 16), (2, 2, 5, 16)], {"is_causal": True, "enable_gqa": True, "scale": 0.1}),
        ([(2, 4, 1, 16), (2, 4, 9, 16), (2, 4, 9, 16)], {"is_causal": True}),
        ([(2, 4, 1, 16), (2, 2, 9, 16), (2, 2, 9, 16), (2, 1, 1, 9)], {"enable_gqa": True}),
        ([(2, 4, 5, 16), (2, 2, 9, 16), (2, 1, 9, 16)], {"enable_gqa": True}),
        ([(2, 1, 5, 16), (1, 3, 9, 16), (1, 3, 9, 16), (5, 9)], {}),
        ([(5, 16), (9, 16), (9, 16), (5, 9)], {}),
        ([(3, 5, 6), (3, 9, 6), (9, 6), (3, 1, 9)], {}),
        ([(2, 3, 2, 5, 16), (3, 2, 9, 16), (2, 1, 1, 9, 16), (3, 1, 5, 9)], {}),
        ([(0, 2, 5, 16), (0, 2, 9, 16), (0, 2, 9, 16)], {}),
        ([(1, 2, 5, 16), (1, 2, 9, 16), (1, 2, 9, 16)], {"dropout_p": 1.0}),
    ],
    ids=str,
)
def test_sdpa_matches_torch(make, shapes, options):
    make.assert_same_function(
        lambda *tensors: okt.scaled_dot_product_attention(*tensors, **options),
        lambda *tensors: SDPA(*tensors, **options),
        *(make(*shape) for shape in shapes),
    )


def test_sdpa_takes_boolean_masks_with_empty_rows_and_causal_bias_objects(make):
    tensors, mask = [make(2, 2, length, 16) for length in (5, 9, 9)], make(2, 1, 5, 9) > 0
    mask[0, 0, 3] = False
    make.assert_same_function(okt.scaled_dot_product_attention, SDPA, *tensors, mask)
    lower_right = okt.scaled_dot_product_attention(*tensors, causal_lower_right(5, 9))
    make.assert_close(lower_right, SDPA(*tensors, torch.ones_like(mask).tril(4)))


def test_sdpa_refuses_heads_that_torch_refuses(make):
    with pytest.raises(ok.ArgumentError, match=r"\(4, 2, 2\) heads"):
        okt.scaled_dot_product_attention(make(1, 4, 3, 8), make(1, 2, 3, 8), make(1, 2, 3, 8))


def test_the_module_has_torchs_call():
    ours, theirs = (inspect.signature(each.MultiheadAttention.forward).parameters for each in (okt, torch.nn))
    assert [(x.name, x.default) for x in ours.values()] == [(x.name, x.default) for x in theirs.values()]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_the_module_matches_torchs(make, data):
    def some(*options):
        return data.draw(st.sampled_from(options))

    def hiding(*shape):
        values = make(*shape, grad=is_float)
        return values if is_float else (values > 0.5) & (torch.arange(shape[-1], device=make.device) > 0)

    flags = {name: some(False, True) for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")}
    is_self, batch, is_float = some(False, True), some((), (3,)), some(False, True)
    widths = (32, 32, 32) if is_self else (32, some(32, 24), some(32, 8))
    ours = okt.MultiheadAttention(32, 2, **flags, kdim=widths[1], vdim=widths[2]).to(make.device, make.dtype)
    for parameter in ours.parameters():
        parameter.data.normal_(0, 0.2)
    theirs = torch.nn.MultiheadAttention(32, 2, **flags, kdim=widths[1], vdim=widths[2], dtype=torch.float64)
    theirs.load_state_dict(ours.state_dict())
    keys = 5 if is_self else 7
    shapes = [
        (*batch, n, e) if flags["batch_first"] else (n, *batch, e) for n, e in zip((5, keys, keys), widths, strict=True)
    ]
    inputs = {
        name: make(*shape)
        for name, shape in zip(("query", "key", "value"), shapes[: 1 if is_self else 3], strict=False)
    }
    options = {"need_weights": some(True, False), "average_attn_weights": some(True, False)}
    if some(False, True):
        inputs["key_padding_mask"] = hiding(*batch, keys)
    if mask := some(None, "2d", "3d", "causal"):
        inputs["attn_mask"] = hiding(*[2 * max(batch, default=1)] * (mask == "3d"), 5, keys)
    # torch's own result with appended keys depends on need_weights.
    if mask == "causal" and not (flags["add_bias_kv"] or flags["add_zero_attn"] or is_float):
        inputs["attn_mask"], options["is_causal"] = torch.ones_like(inputs["attn_mask"]).triu(1), True

    def through(module, tensors):
        def call(*tensors):
            named = dict(zip(inputs, tensors, strict=True))
            return module(**{"key": named["query"], "value": named["query"], **named}, **options)

        return results_and_gradients(call, tensors, module.parameters())

    rival = copy.deepcopy(theirs).to(make.device, make.dtype)
    with sdpa_kernel(SDPBackend.MATH):
        found = [
            through(ours, inputs.values()),
            through(theirs, in_float64(inputs.values())),
            through(rival, inputs.values()),
        ]
    for each in zip(*found, strict=True):
        make.assert_close(*each)


def test_the_returned_weights_are_the_dropped_ones_and_carry_their_gradient(make):
    module, x = (
        okt.MultiheadAttention(16, 1, 0.5, bias=False, batch_first=True).to(make.device, make.dtype),
        make(2, 9, 16),
    )
    out, weights = module(x, x, x)
    rebuilt = module.out_proj(weights @ (x @ module.in_proj_weight[32:].T))
    assert 0.3 < (weights == 0).float().mean() < 0.7
    make.assert_close(out, rebuilt)
    make.assert_close(*(torch.autograd.grad(each.sum(), x, retain_graph=True)[0] for each in (out, rebuilt)))
    assert module.eval()(x, x, x)[1].all()


def test_the_module_compiles_and_trains_inside_torchs_transformer_layer(make):
    theirs = torch.nn.TransformerEncoderLayer(32, 2, 32, dropout=0, batch_first=True).to(make.device, make.dtype)
    ours = copy.deepcopy(theirs)
    ours.self_attn.__class__, padding = (
        okt.MultiheadAttention,
        torch.arange(6, device=make.device) >= make.ints(6, 2)[:, None],
    )
    torch.compiler.reset()
    ours, theirs = torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs.cpu().double()
    make.assert_same_function(lambda x, m: ours(x, None, m), lambda x, m: theirs(x, None, m), make(2, 6, 32), padding)


def with_our_attention(model, how):
    for layer in model.modules():
        if isinstance(layer, torch.nn.TransformerEncoderLayer) and how == "recast":
            layer.self_attn.__class__ = okt.MultiheadAttention
        elif isinstance(layer, torch.nn.TransformerEncoderLayer):
            ours = okt.MultiheadAttention(32, 2, batch_first=True).to(layer.linear1.weight).eval()
            ours.load_state_dict(layer.self_attn.state_dict())
            layer.self_attn = ours
    return model


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("how", ["assigned", "recast", "compiled"])
@pytest.mark.parametrize("layers", [None, 2])
def test_torchs_encoder_runs_the_module_in_evaluation(make, monkeypatch, layers, how):
    theirs = torch.nn.TransformerEncoderLayer(32, 2, 32, dropout=0, batch_first=True)
    theirs = (torch.nn.TransformerEncoder(theirs, layers) if layers else theirs).to(make.device, make.dtype).eval()
    ours, x = with_our_attention(copy.deepcopy(theirs), how), make(3, 6, 32, grad=False)
    padding = torch.arange(6, device=make.device) >= make.ints(5, 2, 0)[:, None]
    expected = theirs.cpu().double().train()(x.cpu().double(), src_key_padding_mask=padding.cpu())
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *_: pytest.fail("torch's fused layer ran"))
    if how == "compiled":
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    out = ours(x, src_key_padding_mask=padding)
    assert out.isfinite().all()
    make.assert_close(out[~padding], expected[~padding.cpu()])


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_the_module_takes_nested_tensors(make, layout):
    module = okt.MultiheadAttention(32, 2, batch_first=True).to(make.device, make.dtype)
    queries, keys = ([make(n, 32, grad=False) for n in lengths] for lengths in ((5, 2), (3, 7)))
    query, key = (torch.nested.nested_tensor(rows, layout=layout) for rows in (queries, keys))
    out, weights = module(query, key, key)
    for row, found, padded in zip(range(2), (out + query).unbind(), weights, strict=True):
        alone, its_weights = module(queries[row], keys[row], keys[row])
        make.assert_close(found, alone + queries[row])
        make.assert_close(padded, torch.nn.functional.pad(its_weights, (0, 7 - len(keys[row]), 0, 5 - len(alone))))


def test_the_causal_hint_replaces_the_mask_only_where_it_does_in_torch():
    ours, theirs, x = okt.MultiheadAttention(16, 2), torch.nn.MultiheadAttention(16, 2), torch.randn(5, 16)
    ours.load_state_dict(theirs.state_dict())
    options = {"attn_mask": ~torch.ones(5, 5, dtype=torch.bool).tril().triu(-1), "is_causal": True}
    for need_weights in (True, False):
        torch.testing.assert_close(*(each(x, x, x, need_weights=need_weights, **options) for each in (ours, theirs)))


def test_the_module_names_a_mask_of_the_wrong_shape(make):
    x = make(5, 2, 16)
    with pytest.raises(ok.ArgumentError, match=r"key_padding_mask is \[5, 2\]; it must be \[2, 5\]"):
        okt.MultiheadAttention(16, 2).to(x)(x, x, x, x[..., 0] > 0)
