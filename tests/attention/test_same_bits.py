"""Without ACCURACY_DEPEND_ON_BATCH, a token has the same bits in training, in any chunk of prefill and in decoding."""

import numpy as np
import pytest
from helpers import ints, normal
from recording_gpu import RecordingGpu
from serving import bits, placed, step_inputs

import oprkit as ok

OTHERS = [(1, 3000), (200, 260), (3, 500)]
SPANS = [(0, 700), (0, 1), (0, 333), (333, 700), (127, 129), (128, 129), (255, 256), (611, 627), (699, 700)]
# Keys are cut into segments at 8,192 and 16,384.
LONG_SPANS = [
    (0, 1),
    (0, 8000),
    (8000, 17_000),
    (8191, 8192),
    (8192, 8193),
    (8180, 8200),
    (16_380, 16_390),
    (16_999, 17_000),
]
MODELS = {
    "llama": (8, 2, 128, ok.bfloat16, {}),
    "a head each": (2, 2, 64, ok.float16, {}),
    "window and sinks": (16, 2, 64, ok.bfloat16, {"window_left": 127}),
    "softcap": (4, 2, 256, ok.bfloat16, {"softcap": 5}),
    "wide": (7, 1, 256, ok.float16, {}),
    "long": (4, 1, 128, ok.bfloat16, {}),
    "long window": (2, 2, 64, ok.float16, {"window_left": 9000}),
    "slopes": (4, 4, 96, ok.bfloat16, {}),
}


class Model:
    """One sequence that is last in a pool of pages, and its results in a training step."""

    def __init__(self, handle, name):
        heads, kv_heads, size, dtype, self.param = MODELS[name]
        tokens, self.spans = (17_000, LONG_SPANS) if "long" in name else (700, SPANS)
        handle.negative_attr = ok.Attribute.ACCURACY_DEPEND_ON_BATCH
        self.handle, self.arrays = handle, step_inputs([*OTHERS, (tokens, tokens)], heads, kv_heads, size, dtype=dtype)
        self.extras = {"sinks": normal(heads, dtype=ok.float32)} if "sinks" in name else {}
        self.extras |= {"alibi_slopes": np.full(heads, 0.01, np.float32)} if "slopes" in name else {}
        pages = self.arrays["page_table"][-1, : -(-tokens // 16)]
        self.whole = {name: np.concatenate(self.arrays[name][pages])[None, :tokens] for name in "kv"}
        self.q = self.arrays["q"][-tokens:]
        trained = self.run("FusedAttn", q=self.q[None], **self.whole)
        self.out, self.lse = bits(trained.out)[0], bits(trained.lse)[0]

    def run(self, operator, **arrays):
        return self.handle.create_operator(operator, causal=True, **self.param)(
            **placed(self.handle, arrays | self.extras)
        )

    def assert_same(self, results, begin, end):
        """The last tokens of the results are these."""
        out, lse = bits(results.out), bits(results.lse)
        np.testing.assert_array_equal((out[-1] if out.ndim == 4 else out)[begin - end :], self.out[begin:end])
        np.testing.assert_array_equal((lse[-1] if lse.ndim == 3 else lse)[:, begin - end :], self.lse[:, begin:end])


@pytest.fixture(params=MODELS)
def model(request, hopper):
    return Model(hopper, request.param)


def test_in_any_serving_step(model):
    for begin, end in model.spans:
        for first in (0, len(OTHERS)):
            new = [count for count, _ in OTHERS[first:]]
            step = {
                "q": np.concatenate([model.arrays["q"][: sum(new)], model.q[begin:end]]),
                "cu_seqlens_q": ints(0, *np.cumsum([*new, end - begin])),
                "seqlens_k": ints(*model.arrays["seqlens_k"][first:-1], end),
                "page_table": model.arrays["page_table"][first:],
            }
            model.assert_same(model.run("FusedAttn", **model.arrays | step), begin, end)


def test_beside_a_draft(model):
    begin, end = model.spans[3]
    step = {"q": np.concatenate([model.q[:3], model.q[begin:end]]), "cu_seqlens_q": ints(0, 3, 3 + end - begin)}
    step |= {"seqlens_k": ints(500, end), "page_table": model.arrays["page_table"][-2:]}
    step["draft_mask"] = np.broadcast_to(np.tri(3, dtype=bool), (2, 3, 3)).copy()
    model.assert_same(model.run("FusedAttn", **model.arrays | step), begin, end)


def test_over_a_dense_cache(model):
    for begin, end in model.spans:
        model.assert_same(
            model.run("FusedAttn", q=model.q[None, begin:end], **model.whole, seqlens_k=ints(end)), begin, end
        )


@pytest.mark.parametrize("is_paged", [False, True])
def test_in_a_decoding_step_that_appends(model, is_paged):
    is_paged = is_paged or "window_left" in model.param  # a window over a linear cache has split_kv's bits
    for begin, end in model.spans[4:]:
        source = model.arrays if is_paged else model.whole
        cache = {"k_cache": source["k"], "v_cache": source["v"], "cache_seqlens": ints(begin)}
        cache |= {"page_table": model.arrays["page_table"][-1:]} if is_paged else {}
        new = {name: model.whole[name][:, begin:end] for name in "kv"}
        model.assert_same(model.run("DecodeAttn", q=model.q[None, begin:end], **cache, **new), begin, end)


def invariant_plan(monkeypatch, operator, limit=None, param=None, **layouts):
    gpu = RecordingGpu(monkeypatch)
    gpu.negative_attr, gpu.workspace_limit_in_bytes = ok.Attribute.ACCURACY_DEPEND_ON_BATCH, limit
    return gpu.create_operator(operator, **param or {}).plan(**layouts)


@pytest.mark.parametrize(
    ("limit", "param", "config"),
    [
        (None, {"need_dbias": True}, "batch-invariant"),
        (None, {"bias_type": "PRE_SCALE_BIAS"}, "batch-invariant"),
        (9 << 20, {}, "unsplit"),
    ],
    ids=str,
)
def test_a_long_pass_keeps_its_bits_under_idle_settings_and_a_low_limit(monkeypatch, limit, param, config):
    tensors = dict.fromkeys("qkv", ok.TensorLayout((1, 16384, 8, 128), ok.bfloat16))
    plan = invariant_plan(monkeypatch, "FusedAttn", limit, param, **tensors, rng_state=ok.TensorLayout((2,), ok.int64))
    assert (plan.algorithm, plan.config) == ("step", config)


@pytest.mark.parametrize("batch", [1, 8, 256])
def test_decoding_needs_no_more_workspace_than_split_kv_does(monkeypatch, batch):
    layouts = dict.fromkeys(("k_cache", "v_cache"), ok.TensorLayout((batch, 32768, 8, 128), ok.bfloat16))
    layouts |= {
        "q": ok.TensorLayout((batch, 1, 32, 128), ok.bfloat16),
        "cache_seqlens": ok.TensorLayout((batch,), ok.int32),
    }
    pinned = RecordingGpu(monkeypatch).create_operator("DecodeAttn")
    pinned.execution_policy = ok.ExecutionPolicy("split_kv", config="batch-invariant")
    assert (
        invariant_plan(monkeypatch, "DecodeAttn", pinned.get_workspace_in_bytes(**layouts), **layouts).algorithm
        == "wgmma"
    )
