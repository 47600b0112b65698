"""The drop-ins for FlexAttention, against its meaning in float64. On a GPU each function is a kernel, so most of the
spellings are tried on the CPU alone."""

import copy
import inspect
import math
import subprocess
import sys
from functools import partial

import pytest
import torch
from flex_helpers import SCORES, causal, masks, modified, our_flex, plain_flex
from torch.nn.attention import flex_attention as theirs
from torch.utils.checkpoint import checkpoint
from torch_helpers import Maker, Recorded, in_float64, results_and_gradients

import oprkit as ok
import oprkit.torch as okt
from oprkit.handle.device import CPU
from oprkit.torch.flex import block_mask as block_masks
from oprkit.torch.flex.values import trace

B, H, S, D = 2, 4, 200, 64
MASKS = list(masks(B, H, S, "cpu"))
TAGS = torch.randint(8, (9, 3), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def cpu():
    return Maker(CPU)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


@pytest.fixture
def builds(monkeypatch):
    """The sizes of each block mask that is built."""
    sizes, build = [], block_masks.build_blocks
    monkeypatch.setattr(block_masks, "build_blocks", lambda *given: sizes.append(given[1]) or build(*given))
    return sizes


def qkv(make, queries=S, keys=S, grad=True):
    return make(B, H, queries, D, grad=grad), make(B, 2, keys, D, grad=grad), make(B, 2, keys, D, grad=grad)


def learned(make):
    return make(H, 16, grad=False).float().requires_grad_()


def documents(device):
    return masks(B, H, S, device)["documents"]


def with_table(attend, q, k, v, table, name="table", **options):
    return attend(q, k, v, partial(SCORES[name], table=table), **options)


def plain_with_documents(*inputs):
    return with_table(plain_flex, *inputs, mask_mod=documents("cpu"))


def check_mask(make, name):
    ours, plain = (masks(B, H, S, device)[name] for device in (make.device, "cpu"))
    make.assert_same_function(partial(our_flex, mask_mod=ours), partial(plain_flex, mask_mod=plain), *qkv(make))


@pytest.mark.parametrize("name", MASKS)
def test_masks(cpu, name):
    check_mask(cpu, name)


@pytest.mark.parametrize("name", ["documents", "empty rows"])
def test_masks_in_the_kernels(cuda_handle, name):
    check_mask(Maker(cuda_handle.device), name)


@pytest.mark.parametrize("name", SCORES)
def test_score_functions_and_the_gradients_of_their_tables(cpu, name):
    def run(attend, *inputs):
        out, lse = with_table(attend, *inputs, name)
        return out, lse + 0 * inputs[3].sum()

    cpu.assert_same_function(partial(run, our_flex), partial(run, plain_flex), *qkv(cpu, 40, 50), learned(cpu))


@pytest.mark.parametrize(
    ("mask_mod", "band"),
    [
        (lambda b, h, i, j: j <= i, (-1, 0)),
        (okt.and_masks(lambda b, h, i, j: i >= j), (-1, 0)),
        (lambda b, h, i, j: j >= i, (0, -1)),
        (okt.and_masks(causal, lambda b, h, i, j: i - j < 9), (8, 0)),
        (lambda b, h, i, j: (i - j).abs() <= 4, (4, 4)),
        (lambda b, h, i, j: j < i, None),
        (lambda b, h, i, j: (j <= i) & (j > 2), None),
        (lambda b, h, i, j: (j <= i) | (j > 40), None),
        (okt.and_masks(), (-1, -1)),
    ],
)
def test_only_a_band_runs_as_the_built_in_rule(cpu, mask_mod, band):
    assert trace(mask_mod, torch.device("cpu"), is_mask=True).function.band == band
    cpu.assert_same_function(
        partial(our_flex, mask_mod=mask_mod), partial(plain_flex, mask_mod=mask_mod), *qkv(cpu, 30, 50)
    )


def test_a_causal_function_leaves_the_alignment_of_a_window_alone(cpu):
    q, k, v = (each.transpose(1, 2) for each in qkv(cpu, 30, 50, grad=False))
    expected = okt.attention(q, k, v, torch.ones(30, 50, dtype=torch.bool).tril(), window_left=25)
    cpu.assert_close(okt.attention(q, k, v, mask_mod=causal, window_left=25), expected)


def test_both_functions(make):
    ours = partial(with_table, our_flex, mask_mod=documents(make.device))
    make.assert_same_function(ours, plain_with_documents, *qkv(make), learned(make))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_result_is_torchs_own(cpu):
    inputs, score_mod, mask_mod = qkv(cpu, grad=False), partial(SCORES["softcap"], table=None), documents("cpu")
    options = {"score_mod": lambda s, b, h, i, j: score_mod(s, b, h, i, j), "scale": 0.3, "enable_gqa": True}
    for module in (okt, theirs):  # whose mask it is
        mask = module.create_block_mask(mask_mod, B, None, S, S, "cpu")
        expected = theirs.flex_attention(*inputs, block_mask=mask, **options)
        cpu.assert_close(okt.flex_attention(*inputs, block_mask=mask, **options), expected)


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_the_signatures_are_torchs(name):
    ours, expected = (inspect.signature(getattr(module, name)).parameters.values() for module in (okt, theirs))
    described = [[(each.name, each.kind, each.default) for each in side] for side in (ours, expected)]
    assert described[0][: len(described[1])] == described[1]


def test_shared_keys_one_query_and_values_of_their_own_size(cpu):
    def offset(b, h, i, j):
        return j <= i + 30 * (b + 1)

    ours, plain = (partial(attend, mask_mod=offset, scale=0.2) for attend in (our_flex, plain_flex))
    cpu.assert_same_function(ours, plain, cpu(3, H, 1, 16), cpu(1, 1, 99, 16), cpu(1, 1, 99, 24))


def test_the_output_has_the_layout_of_the_query(cpu):
    q = cpu(B, H, 9, 16)
    for each in (q, q.transpose(1, 2).contiguous().transpose(1, 2)):
        assert okt.flex_attention(each, q, q).stride() == each.stride()


def test_auxiliary_outputs(cpu):
    (q, k, v), table, mask_mod = qkv(cpu), learned(cpu), masks(B, H, S, "cpu")["empty rows"]
    score_mod = partial(SCORES["table"], table=table)
    attend = partial(
        okt.flex_attention, q, k, v, score_mod, okt.create_block_mask(mask_mod, 1, 1, S, S, "cpu"), 1.0, True
    )
    scores = modified(q @ k.repeat_interleave(2, 1).mT, score_mod, mask_mod).detach()
    _, aux = attend(return_aux=okt.AuxRequest(lse=True, max_scores=True))
    torch.testing.assert_close(aux.lse, scores.logsumexp(-1))
    torch.testing.assert_close(aux.max_scores, scores.amax(-1))
    assert aux.lse.requires_grad and not aux.max_scores.requires_grad
    assert attend(return_aux=okt.AuxRequest())[1] == (None, None)


def test_captured_numbers_and_tensors_are_read_at_each_call(cpu):
    inputs = qkv(cpu, 9, 9, grad=False)

    def score_mod(s, b, h, i, j):
        return s * factor + table[j]

    for factor, table in (  # noqa: B007 (the function reads them)
        (2.0, cpu(9, grad=False)),
        (-0.5, cpu(30, grad=False).double()),
        (3, cpu.ints(*range(9)).short()),
    ):
        cpu.assert_close(our_flex(*inputs, score_mod)[0], plain_flex(*in_float64(inputs), score_mod)[0])


def test_a_mask_is_built_once_and_again_when_its_tensor_changes(make, builds):
    inputs, ids = qkv(make, grad=False), (torch.arange(S) // 70).repeat(B, 1).to(make.device)

    def same(ids):
        return lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j <= i)

    mask = okt.create_block_mask(same(ids), B, None, S, S, make.device)
    for count in (1, 2):
        for _ in range(2):
            expected = plain_flex(*in_float64(inputs), mask_mod=same(ids.cpu()))[0]
            make.assert_close(our_flex(*inputs, block_mask=mask)[0], expected)
        assert len(builds) == count
        ids[1, 20:] += 1


@pytest.mark.parametrize("dtype", [torch.int16, torch.float64])
def test_a_mask_follows_a_tensor_that_has_to_be_converted(cpu, dtype):
    inputs, ids = qkv(cpu, 9, 9, grad=False), torch.zeros(9, dtype=dtype)
    mask = okt.create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 9, 9, "cpu")
    ours = partial(our_flex, block_mask=mask)
    for each in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        ids[4:] = ids[4:].cumsum(0) + 1
        cpu.assert_close(each(*inputs)[0], plain_flex(*inputs, mask_mod=mask.mask_mod)[0])


@pytest.mark.parametrize("is_in_place", [False, True])
def test_our_masks_lists_may_be_edited(cpu, builds, is_in_place):
    inputs, mask = qkv(cpu, 8, 8, grad=False), okt.create_block_mask(causal, 1, 1, 8, 8, "cpu", 4)
    counts = mask.full_kv_num_blocks
    our_flex(*inputs, block_mask=mask)
    assert len(builds) == 1
    if is_in_place:
        counts.zero_()
    else:
        mask.full_kv_num_blocks = torch.zeros_like(counts)
    expected = plain_flex(*inputs, mask_mod=lambda b, h, i, j: (j <= i) & (i // 4 == j // 4))[0]
    cpu.assert_close(our_flex(*inputs, block_mask=mask)[0], expected)


def test_a_mask_made_for_one_head_follows_a_function_that_reads_the_head(cpu):
    mask_mod = masks(B, H, S, "cpu")["window"]
    ours = partial(our_flex, block_mask=okt.create_block_mask(mask_mod, None, None, S, S, "cpu"))
    for each in (torch.compile(ours, fullgraph=True, backend="aot_eager"), ours):
        cpu.assert_same_function(each, partial(plain_flex, mask_mod=mask_mod), *qkv(cpu))


def listed(device, mask_mod=causal):
    """Blocks of 64 x 32, unsorted and with junk past the counts, and the mask function that they amount to."""
    states = torch.randint(3, (1, H, 4, 7), generator=torch.Generator().manual_seed(0))
    lists = []
    for state in (1, 2):
        lists += (
            (states == state).sum(3).int(),
            ((states == state) * torch.arange(1, 8)).argsort(3, descending=True).int(),
        )
    lists = [each.to(device) for each in lists]
    mask = okt.BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=(64, 32), mask_mod=mask_mod, seq_lengths=(S, S))

    def amounts_to(b, h, i, j):
        state = states[0, h, i // 64, j // 32]
        return (state == 2) | ((state == 1) & (mask_mod or okt.noop_mask)(b, h, i, j))

    return mask, amounts_to


def test_torchs_block_mask_is_obeyed_and_converted_once(make, builds):
    mask, amounts_to = listed(make.device)
    for _ in range(2):
        make.assert_same_function(
            partial(our_flex, block_mask=mask), partial(plain_flex, mask_mod=amounts_to), *qkv(make)
        )
    assert len(builds) == 1


def test_torchs_block_mask_may_be_edited(cpu):
    (mask, amounts_to), inputs = listed("cpu", None), qkv(cpu, grad=False)
    cpu.assert_close(our_flex(*inputs, block_mask=mask)[0], plain_flex(*inputs, mask_mod=amounts_to)[0])
    mask.mask_mod = causal
    cpu.assert_close(our_flex(*inputs, block_mask=mask)[0], plain_flex(*inputs, mask_mod=listed("cpu")[1])[0])
    mask.kv_num_blocks.zero_()
    mask.full_kv_num_blocks.zero_()
    assert not our_flex(*inputs, block_mask=mask)[0].any()


def test_our_mask_has_torchs_lists(cpu):
    ours, expected = (module.create_block_mask(documents("cpu"), B, None, S, S, "cpu", 32) for module in (okt, theirs))
    assert isinstance(ours, theirs.BlockMask) and ours.shape == expected.shape and ours.to("cpu") is ours
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_num_blocks"):
        assert torch.equal(getattr(ours, name), getattr(expected, name))
    assert (ours.sparsity(), str(ours)) == (expected.sparsity(), str(expected))
    inputs = qkv(cpu, grad=False)
    assert torch.equal(*(our_flex(*inputs, block_mask=each)[0] for each in (ours, copy.deepcopy(ours))))


@pytest.mark.parametrize("sizes", [(1, 1, 0, 9), (1, 1, 9, 0), (1, 1, 0, 0), (0, 1, 9, 9), (1, 0, 9, 9)])
def test_an_empty_mask_has_torchs_lists(sizes):
    ours, expected = (module.create_block_mask(causal, *sizes, "cpu") for module in (okt, theirs))
    for name in ("kv_num_blocks", "kv_indices", "q_num_blocks", "q_indices"):
        assert torch.equal(getattr(ours, name), getattr(expected, name))


def test_decoding_with_a_slice_of_the_mask(cpu):
    q, k, v = qkv(cpu, grad=False)
    row, place = okt.create_block_mask(causal, 1, 1, S, S, "cpu")[:, :, 1], torch.tensor([150])
    row.mask_mod, row.seq_lengths = lambda b, h, i, j: causal(b, h, i + place[0], j), (1, S)
    cpu.assert_close(
        our_flex(q[:, :, place], k, v, block_mask=row)[0], plain_flex(q, k, v, None, causal)[0][:, :, place]
    )


def test_functions_on_packed_sequences_with_other_rules(cpu):
    offsets = cpu.ints(0, 7, 20)

    def ours(q, k, v, table):
        functions = {"score_mod": partial(SCORES["table"], table=table), "mask_mod": lambda b, h, i, j: i - j != b + 1}
        return okt.attention(q, k, v, causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **functions)

    def plain(q, k, v, table):
        def one(gap, *parts):
            heads_first = (x.transpose(0, 1)[None] for x in parts)
            return with_table(plain_flex, *heads_first, table, mask_mod=lambda b, h, i, j: (j <= i) & (i - j != gap))[0]

        return torch.cat([*map(one, (1, 2), *(x.split([7, 13]) for x in (q, k, v)))], 2)[0].transpose(0, 1)

    cpu.assert_same_function(ours, plain, cpu(20, H, 16), cpu(20, 2, 16), cpu(20, 2, 16), learned(cpu))


def test_dropout_repeats_its_mask_in_the_backward_pass(cpu):
    def attend(q, k, v, **options):
        return okt.attention(q, k, v, dropout_prob=0.3, rng_state=torch.tensor([1, 2]), **options)

    inputs = cpu(B, 9, H, 16), cpu(B, 9, H, 16), cpu(B, 9, H, 16)
    rules = {"mask_mod": causal}, {"causal": True}
    for pair in zip(*(results_and_gradients(partial(attend, **each), inputs) for each in rules), strict=True):
        cpu.assert_close(*pair)


def test_autocast_casts_the_inputs_and_not_the_tables(make):
    inputs, dtype = [each.detach().float().requires_grad_() for each in (*qkv(make), learned(make))], torch.float16
    ours = partial(with_table, our_flex, mask_mod=documents(make.device))
    found = results_and_gradients(torch.autocast(make.device.partition(":")[0], dtype)(ours), inputs)
    expected = results_and_gradients(lambda *x: ours(*(each.to(dtype) for each in x[:3]), x[3]), inputs)
    assert found[0].dtype == dtype and all(map(torch.equal, found, expected))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(cpu, use_reentrant):
    ours, inputs = partial(with_table, our_flex, mask_mod=documents("cpu")), (*qkv(cpu), learned(cpu))
    expected = torch.autograd.grad(ours(*inputs)[0].square().sum(), inputs)
    checkpoint(ours, *inputs, use_reentrant=use_reentrant)[0].square().sum().backward()
    assert all(torch.equal(each.grad, gradient) for each, gradient in zip(inputs, expected, strict=True))


def test_a_mask_made_in_inference_mode_serves_training(cpu):
    with torch.inference_mode():
        mask = okt.create_block_mask(causal, 1, 1, S, S, "cpu")
    cpu.assert_same_function(partial(our_flex, block_mask=mask), partial(plain_flex, mask_mod=causal), *qkv(cpu))


def test_opcheck(make):
    with Recorded() as recorded:
        with_table(our_flex, *qkv(make), learned(make), mask_mod=documents(make.device))[0].sum().backward()
    assert len(recorded.calls) == 3
    for op, args in recorded.calls:
        needs_grad = "backward" not in op.name()
        leaves = [x.detach().requires_grad_(x.requires_grad and needs_grad) if torch.is_tensor(x) else x for x in args]
        # A block mask has words that are never written, so two runs differ there.
        only = {"test_utils": ("test_schema", "test_faketensor")} if "block_mask" in op.name() else {}
        torch.library.opcheck(op, leaves, **only)


@pytest.mark.parametrize("place", ["inside", "outside", "by compiled code", "in a checkpoint"])
def test_compile_has_no_graph_break(make, place):
    mask_mod, inputs = documents(make.device), (*qkv(make), learned(make))
    create = torch.compile(okt.create_block_mask, fullgraph=True) if "compiled" in place else okt.create_block_mask
    options = {"block_mask": create(mask_mod, B, None, S, S, make.device)}
    ours = partial(
        with_table, our_flex, **options if place in ("outside", "by compiled code") else {"mask_mod": mask_mod}
    )
    outer = (lambda *x: checkpoint(ours, *x, use_reentrant=False)) if "checkpoint" in place else ours
    for each in (torch.compile(outer, fullgraph=True, backend="aot_eager"), ours):
        make.assert_same_function(each, plain_with_documents, *inputs)


@pytest.mark.parametrize("name", MASKS)
def test_compile_traces_each_mask_as_eager_does(cpu, name):
    ours, inputs = partial(our_flex, mask_mod=masks(B, H, S, "cpu")[name]), qkv(cpu, grad=False)
    assert torch.equal(torch.compile(ours, fullgraph=True, backend="eager")(*inputs)[0], ours(*inputs)[0])


@pytest.mark.parametrize("name", SCORES)
def test_compile_traces_each_score_function_as_eager_does(cpu, name):
    ours, inputs = partial(with_table, our_flex, name=name), (*qkv(cpu, 9, 9, grad=False), learned(cpu))
    assert torch.equal(torch.compile(ours, fullgraph=True, backend="aot_eager")(*inputs)[0], ours(*inputs)[0])


WITHOUT_PRIVATE_HELPERS = """
import torch, torch._dynamo, torch._higher_order_ops.wrap as wrap
helper = wrap.dynamo_bypassing_wrapper
del wrap.dynamo_bypassing_wrapper
import oprkit.torch as okt
wrap.dynamo_bypassing_wrapper = helper  # this torch needs it itself
assert not okt.flex.dynamo.CAN_FOLLOW

def attend(q, table):
    mask = okt.create_block_mask(lambda b, h, i, j: j <= i + 1, 1, 1, 9, 9, "cpu")
    return okt.flex_attention(q, q, q, lambda s, b, h, i, j: s + table[j], mask)

q, table = torch.randn(1, 2, 9, 16), torch.randn(9)
bias = table.masked_fill(torch.ones(9, 9).triu(2).bool(), -torch.inf)
for each in (attend, torch.compile(attend, backend="aot_eager")):
    torch.testing.assert_close(each(q, table), torch.nn.functional.scaled_dot_product_attention(q, q, q, bias))
"""


def test_a_torch_without_the_private_helpers_only_breaks_the_graph():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_HELPERS], check=True)


def test_compile_takes_torchs_block_mask(cpu):
    mask, amounts_to = listed("cpu")
    compiled = torch.compile(partial(our_flex, block_mask=mask), fullgraph=True, backend="aot_eager")
    cpu.assert_same_function(compiled, partial(plain_flex, mask_mod=amounts_to), *qkv(cpu))


def test_inductor_compiles_once_for_any_length_and_window(cpu):
    def attend(flex, window, q, k, v, table):
        def score_mod(s, b, h, i, j):
            return torch.where(j == 1, -math.inf, s + table[h, j * 16 // k.shape[2]])

        return flex(q * 2, k, v, score_mod, lambda b, h, i, j: (window > i - j) & (j <= i))

    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for length, window, stance in ((150, 30, "default"), (301, 77, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            ours, plain = partial(compiled, our_flex, window), partial(attend, plain_flex, window)
            cpu.assert_same_function(ours, plain, *qkv(cpu, length, length), learned(cpu))


def test_a_cuda_graph_builds_the_mask_and_runs_both_passes(cuda_handle):
    make = Maker(cuda_handle.device)
    ids, stream = torch.zeros(B, S, dtype=torch.int64, device=make.device), torch.cuda.Stream()
    inputs = (*qkv(make), learned(make))

    def step():
        leaves = [each.detach().requires_grad_() for each in inputs]
        out, _ = with_table(our_flex, *leaves, mask_mod=lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j <= i))
        return out.detach(), *torch.autograd.grad(out, leaves, inputs[0].detach())

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = step()
    ids[:, 130:] = 1
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.parametrize(
    ("score_mod", "named"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, "a branch on a value"),
        (lambda s, b, h, i, j: torch.lgamma(s), "lgamma"),
        (lambda s, b, h, i, j: s.cumsum(0), ".cumsum"),
        (lambda s, b, h, i, j: s.detach(), ".detach"),
        (lambda s, b, h, i, j: math.exp(s), "a function of `math`"),
        (lambda s, b, h, i, j: torch.round(s, decimals=2), "round with these arguments"),
        (lambda s, b, h, i, j: s + torch.ones(4, 9, 9)[h], r"\[9, 9\] elements"),
        (lambda s, b, h, i, j: s + torch.ones(4)[h, i], "2 indices"),
        (lambda s, b, h, i, j: s + i.to(torch.int8), "a cast to torch.int8"),
        (lambda s, b, h, i, j: s + torch.tensor(j), r"torch.tensor\(\) of a value"),
        (lambda s, b, h, i, j: s + TAGS[i], "a row of 3 elements as one value"),
        (lambda s, b, h, i, j: TAGS[i], r"a result of \[3\] elements"),
        (lambda s, b, h, i, j: s + torch.ones(4, 9, 5)[h].view(5, 9)[i, j], "indexing of a reshaped row"),
        (lambda s, b, h, i, j: s + (TAGS[i][:, None] == TAGS[j][None, :]).any(), "rows that are reshaped"),
        (lambda s, b, h, i, j: s + ((TAGS[i] + 1).unsqueeze(-1) == TAGS[j]).any(), "rows that are reshaped"),
        (lambda s, b, h, i, j: s + (TAGS[:, :, None][i] == TAGS[j]).any(), "along different axes"),
        (lambda s, b, h, i, j: s + TAGS.to(torch.float8_e4m3fn)[i, 0], "a captured tensor of torch.float8_e4m3fn"),
        (lambda s, b, h, i, j: s + TAGS.to(torch.uint16)[i, 0], "a captured tensor of torch.uint16"),
        (lambda s, b, h, i, j: s + TAGS.to_sparse()[i, 0], "a captured tensor of torch.sparse_coo"),
        (lambda s, b, h, i, j: s + torch.ones(0)[j], r"a captured tensor of shape \[0\]"),
        (lambda s, b, h, i, j: s + torch.ones([2] * 6)[b, h, i, j, 0, 0], r"shape \[2, 2, 2, 2, 2, 2\]"),
    ],
)
def test_what_cannot_be_traced_is_named_with_its_line(cpu, score_mod, named):
    with pytest.raises(
        ok.ArgumentError, match=f"{named}.*test_flex_attention.py, line {score_mod.__code__.co_firstlineno}:"
    ):
        our_flex(*qkv(cpu, 9, 9), score_mod)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
)
def test_each_dtype_of_a_captured_tensor(cpu, dtype):
    table, inputs = TAGS.to(getattr(torch, dtype)), qkv(cpu, 9, 9, grad=False)
    expected = plain_flex(*in_float64(inputs), lambda s, b, h, i, j: s + table.double()[j, 0])[0]
    cpu.assert_close(our_flex(*inputs, lambda s, b, h, i, j: s + table[j, 0])[0], expected)


def test_a_row_keeps_its_meaning(cpu):
    def score_mod(s, b, h, i, j):
        return s * TAGS[i].ndim + torch.isin(TAGS[i], TAGS[j]).sum() + (TAGS[i].unsqueeze(0) == j).any()

    counts = (TAGS[:, None, :, None] == TAGS[None, :, None]).any(3).sum(2) + (TAGS[..., None] == torch.arange(9)).any(1)
    inputs = qkv(cpu, 9, 9, grad=False)
    expected = plain_flex(*in_float64(inputs), lambda s, b, h, i, j: s + counts[i, j])[0]
    cpu.assert_close(our_flex(*inputs, score_mod)[0], expected)


def test_compile_names_what_cannot_be_traced(cpu):
    with pytest.raises(Exception, match=r"(?s)cannot trace lgamma.*test_flex_attention.py"):
        torch.compile(our_flex, backend="aot_eager")(*qkv(cpu, 9, 9), lambda s, b, h, i, j: torch.lgamma(s))


def test_after_a_graph_break_a_branch_is_named_as_in_eager(cpu):
    with pytest.raises(ok.ArgumentError, match="a branch on a value"):
        torch.compile(our_flex, backend="aot_eager")(*qkv(cpu, 9, 9), lambda s, b, h, i, j: s if i > j else -s)


def test_bad_arguments(cpu):
    (q, k, v), mask, tables = (
        qkv(cpu, 9, 9),
        okt.create_block_mask(causal, 1, 1, 9, 8, "cpu"),
        torch.ones(9, 9).unbind(),
    )
    for arguments, error, message in [
        ({"block_mask": mask}, ok.ArgumentError, r"made for \[1, 1, 9, 8\], but the scores are \[2, 4, 9, 9\]"),
        ({"block_mask": torch.ones(9, 9)}, ok.ArgumentTypeError, "must be from create_block_mask"),
        ({"enable_gqa": False}, ok.ArgumentError, "needs enable_gqa=True"),
        ({"score_mod": causal}, ok.ArgumentTypeError, r"must be a function of \(score, b, h"),
        ({"score_mod": lambda *_: None}, ok.ArgumentTypeError, "returned a NoneType"),
        ({"score_mod": lambda s, b, h, i, j: sum(t[i] for t in tables)}, ok.ArgumentError, "at most 8"),
        ({"return_lse": True, "return_aux": okt.AuxRequest()}, ok.ArgumentError, "both given"),
        ({"return_aux": True}, ok.ArgumentTypeError, "must be an AuxRequest"),
        ({"query": q[0]}, ok.ArgumentError, r"each must be \[batch, heads"),
    ]:
        with pytest.raises(error, match=message):
            okt.flex_attention(**{"query": q, "key": k, "value": v, "enable_gqa": True} | arguments)
    with pytest.raises(ok.ArgumentError, match="must return a bool"):
        okt.create_block_mask(lambda b, h, i, j: i - j, 1, 1, 9, 9, "cpu")
    with pytest.raises(ok.ArgumentError, match="must be positive"):
        okt.create_block_mask(causal, 1, 1, -9, 9, "cpu")
    with pytest.raises(ok.UnsupportedError, match="do not combine"):
        okt.attention(q, q, q, mask_mod=causal, out=torch.empty_like(q))


ON_FLOATS = (
    "abs absolute neg negative positive sign sgn floor ceil trunc fix round exp exp2 expm1 square reciprocal tanh "
    "sigmoid erf erfc sin cos tan atan arctan sinh cosh relu isnan isinf isfinite isneginf isposinf logical_not clone"
)
ON_TWO_FLOATS = (
    "add sub subtract mul multiply div divide true_divide floor_divide remainder fmod minimum maximum min max lt le gt "
    "ge eq ne less less_equal greater greater_equal not_equal logical_and logical_or logical_xor logaddexp hypot "
    "clamp_min clamp_max"
)
ON_TWO_INTEGERS = (
    "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift fmod remainder floor_divide"
)


@pytest.mark.parametrize("as_method", [False, True])
@pytest.mark.parametrize(
    ("names", "operands"),
    [
        (ON_FLOATS, lambda s, i, j: (s / 4,)),
        ("log log2 log10 log1p sqrt rsqrt", lambda s, i, j: (s * s + 1,)),
        (ON_TWO_FLOATS, lambda s, i, j: (s, (j - 4.5) / 3)),
        (ON_TWO_INTEGERS, lambda s, i, j: (i - 5, j % 2 + 1)),
        ("pow", lambda s, i, j: (s.abs() + 0.5, j / 7)),
        ("lerp", lambda s, i, j: (s, i.to(s.dtype), 0.3)),
    ],
    ids=["unary", "positive", "binary", "integers", "pow", "lerp"],
)
def test_each_spelling_means_what_it_does_in_torch(cpu, names, operands, as_method):
    inputs = qkv(cpu, 9, 9, grad=False)
    for name in names.split():

        def score_mod(s, b, h, i, j, name=name):
            first, *others = operands(s, i, j)
            return s + (getattr(first, name)(*others) if as_method else getattr(torch, name)(first, *others))

        cpu.assert_close(our_flex(*inputs, score_mod)[0], plain_flex(*in_float64(inputs), score_mod)[0])
