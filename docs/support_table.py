"""Writes algorithm-support.md from what the algorithms answer: python docs/support_table.py"""

from pathlib import Path

import oprkit as ok
from oprkit.testing import OfflineHandle

PAGE = Path(__file__).parent / "reference" / "algorithm-support.md"
INTRODUCTION = """# Algorithm support

`docs/support_table.py` writes this page by asking each GPU algorithm about a sample problem.
`yes` means sm_80 and later, and `sm_90` that GPU alone. What `cudnn` takes depends on the installed cuDNN, so ask
`oprkit explain` for that.
"""


def tensors(names: str, *shape: int, dtype: ok.DType = ok.bfloat16, **options: object) -> dict[str, object]:
    return dict.fromkeys(names.split(), ok.TensorLayout(shape, dtype, **options))


def lengths(names: str, *shape: int) -> dict[str, object]:
    return tensors(names, *shape, dtype=ok.int32)


INT8, FP8 = ok.QuantizedS8(0.1), ok.QuantizedF8(1)
TOKEN_SCALES = tensors("k_scale v_scale", 32, 16, 8, dtype=ok.float32)
DRAFT_MASK = tensors("draft_mask", 2, 4, 4, dtype=ok.bool_)
QKV = tensors("q k v", 2, 256, 8, 64)
PAGED = QKV | tensors("k v", 32, 16, 8, 64) | lengths("page_table", 2, 16) | lengths("seqlens_k", 2)
ATTENTION = {
    "float16, bfloat16": QKV,
    "float32": tensors("q k v", 2, 256, 8, 64, dtype=ok.float32),
    "Head size 80": tensors("q k v", 2, 256, 8, 80),
    "Head size 256": tensors("q k v", 2, 256, 8, 256),
    "Head size 20": tensors("q k v", 2, 256, 8, 20),
    "Head size 512": tensors("q k v", 2, 256, 8, 512),
    "Grouped queries, causal, window": QKV | tensors("k v", 2, 256, 2, 64) | {"causal": True, "window_left": 9},
    "Padded": QKV | lengths("seqlens_q seqlens_k", 2),
    "Packed": tensors("q k v", 512, 8, 64) | lengths("cu_seqlens_q cu_seqlens_k", 3),
    "Paged, at any page size": PAGED | tensors("k v", 512, 1, 8, 64),
    "int8 pages": PAGED | tensors("k v", 32, 16, 8, 64, dtype=INT8),
    "Bias or boolean mask": QKV | tensors("bias", 256, 256),
    "Softcap, ALiBi, sinks": QKV | tensors("alibi_slopes sinks", 8, dtype=ok.float32) | {"softcap": 30},
    "Key windows by sequence": QKV | lengths("key_windows", 2, 2, 256),
    "Score function": QKV
    | tensors("table0", 8, dtype=ok.float32)
    | {"score_mod": lambda score, b, h, i, j, slopes: score - slopes[h] * abs(i - j)},
    "Mask function": QKV | lengths("table0", 2, 256) | {"mask_mod": lambda b, h, i, j, ids: ids[b, i] == ids[b, j]},
    "Dropout": QKV | {"dropout_prob": 0.1},
    "Unaligned heads": QKV | tensors("k", 2, 256, 8, 64, alignment=2),
    "One query a sequence": QKV | tensors("q", 2, 1, 8, 64),
}
FP8_PAGES = PAGED | tensors("k v", 32, 16, 8, 64, dtype=FP8)
PACKED_QUERIES = tensors("q", 40, 8, 64) | lengths("cu_seqlens_q", 3) | {"causal": True}
SERVING = {
    "Packed queries over pages": PAGED | PACKED_QUERIES,
    "With fp8 pages, and a scale a token": FP8_PAGES | PACKED_QUERIES | TOKEN_SCALES,
    "With fp8 queries": FP8_PAGES | PACKED_QUERIES | tensors("q", 40, 8, 64, dtype=FP8),
    "With a draft mask": PAGED | PACKED_QUERIES | DRAFT_MASK,
    "With a shared prefix": PAGED | PACKED_QUERIES | lengths("shared_prefix", 1),
    "With chosen slots": PAGED | PACKED_QUERIES | lengths("key_slots", 40, 64),
}
STEP = tensors("q k v", 2, 1, 8, 64) | tensors("k_cache v_cache", 2, 256, 8, 64) | lengths("cache_seqlens", 2)
DECODE = {
    "float16, bfloat16": STEP,
    "float32": STEP
    | tensors("q k v", 2, 1, 8, 64, dtype=ok.float32)
    | tensors("k_cache v_cache", 2, 256, 8, 64, dtype=ok.float32),
    "Latent, 576 and 512": tensors("q", 2, 1, 16, 576)
    | tensors("k", 2, 1, 1, 576)
    | tensors("k_cache", 2, 256, 1, 576)
    | tensors("v_cache", 2, 256, 1, 512, strides=(256 * 576, 576, 576, 1))
    | lengths("cache_seqlens", 2),
    "Chosen slots": STEP | lengths("key_slots", 2, 1, 64),
    "Head size 20": STEP | tensors("q k v", 2, 1, 8, 20) | tensors("k_cache v_cache", 2, 256, 8, 20),
    "Paged, int8": STEP | tensors("k_cache v_cache", 32, 16, 8, 64, dtype=INT8) | lengths("page_table", 2, 16),
    "Draft tokens, rotary": STEP | tensors("q k v", 2, 4, 8, 64) | tensors("rotary_cos rotary_sin", 256, 32),
    "Paged, fp8 with a scale a token": STEP
    | tensors("k_cache v_cache", 32, 16, 8, 64, dtype=FP8)
    | lengths("page_table", 2, 16)
    | TOKEN_SCALES,
    "Draft mask, positions": STEP
    | tensors("q k v", 2, 4, 8, 64)
    | tensors("rotary_cos rotary_sin", 256, 32)
    | lengths("positions", 2, 4)
    | DRAFT_MASK,
    "Cyclic, sink tokens": STEP | {"cyclic": True, "window_left": 99, "sink_tokens": 4},
    "32 heads on one KV head": STEP
    | tensors("q", 2, 1, 32, 64)
    | tensors("k v", 2, 1, 1, 64)
    | tensors("k_cache v_cache", 2, 256, 1, 64),
    "Beams": STEP | lengths("cache_indirection", 1, 2, 256),
}
WIDTHS = dict.fromkeys(("embedding_size", "k_size", "v_size", *(f"{part}proj_size" for part in "qkvo")), 64)
SELF = WIDTHS | tensors("queries", 2, 256, 64) | tensors("qkvo_weight_bias", 4 * 64 * 64)
IN_FLOAT32 = tensors("queries", 2, 256, 64, dtype=ok.float32) | tensors(
    "qkvo_weight_bias", 4 * 64 * 64, dtype=ok.float32
)
LAYER = {
    "float16, bfloat16, float32": SELF,
    "Weights returned": SELF | {"need_weights": True},
    "Weights returned in float32": SELF | IN_FLOAT32 | {"need_weights": True},
    "Causal with appended keys": SELF | {"attn_mask_type": "DEFAULT_MASK", "add_zero_attn": True},
}


def convolution(
    format: str, src: tuple[int, ...], filter: tuple[int, ...], dtype: ok.DType = INT8, **fields: object
) -> dict[str, object]:
    return {
        "format": format,
        **fields,
        **tensors("src", *src, dtype=dtype),
        **tensors("filter", *filter, dtype=INT8 if dtype.is_quantized else dtype),
        "dst": dtype,
    }


CONVOLUTION = {
    "int8 NHWC": convolution("NHWC", (8, 14, 14, 64), (64, 3, 3, 64)),
    "uint8 NHWC, with a zero point": convolution("NHWC", (8, 14, 14, 64), (64, 3, 3, 64), ok.Quantized8Asymm(1, 9)),
    "int8 NHWC, groups of 8": convolution("NHWC", (8, 14, 14, 64), (8, 8, 3, 3, 8), sparse="GROUP"),
    "int8 NHWC, 3 channels": convolution("NHWC", (8, 14, 14, 3), (64, 3, 3, 3)),
    "int8 NCHW": convolution("NCHW", (8, 64, 14, 14), (64, 64, 3, 3)),
    "int8 NCHW4": convolution("NCHW4", (8, 16, 14, 14, 4), (64, 16, 3, 3, 4)),
    "int8 NCHW32": convolution("NCHW32", (8, 2, 14, 14, 32), (64, 2, 3, 3, 32)),
    "int8 NCHW, depthwise": convolution("NCHW", (8, 64, 14, 14), (64, 1, 1, 3, 3), sparse="GROUP"),
    "float16, bfloat16 in NHWC": convolution("NHWC", (8, 14, 14, 64), (64, 3, 3, 64), ok.float16),
    "Other floats": convolution("NCHW", (8, 64, 14, 14), (64, 64, 3, 3), ok.float16),
}
TABLES = {
    ok.FusedAttnForward: ATTENTION | SERVING,
    ok.FusedAttnBackward: ATTENTION,
    ok.DecodeAttn: DECODE,
    ok.MultiHeadAttnForward: LAYER,
    ok.MultiHeadAttnBackward: LAYER,
    ok.ConvBiasForward: CONVOLUTION,
}


def explain(target: str, kind: type[ok.Operator], problem: dict[str, object]) -> ok.Explanation:
    layouts = {name: value for name, value in problem.items() if isinstance(value, ok.TensorLayout | ok.DType)}
    handle, fields = OfflineHandle(target), {name: value for name, value in problem.items() if name not in layouts}
    if kind.forward:
        layouts = handle.create_operator(kind.forward, **fields).deduce_layout(**layouts)
        inputs = (*kind.inputs, *kind.keyword_inputs)
        layouts = {name: value for name, value in (layouts | {"diff": layouts["out"]}).items() if name in inputs}
    return handle.create_operator(kind, **fields).explain(**layouts)


def table(kind: type[ok.Operator], problems: dict[str, dict[str, object]]) -> str:
    usual = explain("sm_90", kind, next(iter(problems.values())))
    names, rows = [finding.name for finding in usual if finding.name != "cudnn"], []
    for label, problem in problems.items():
        older, hopper = (explain(target, kind, problem) for target in ("sm_80", "sm_90"))
        rows.append([label, *("yes" if older[name].info else "sm_90" if hopper[name].info else "" for name in names)])
    rows[:0] = [["Problem", *(f"`{name}`" for name in names)], ["---"] * (1 + len(names))]
    return f"\n## {kind.name}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page() -> str:
    return INTRODUCTION + "".join(table(*each) for each in TABLES.items())


if __name__ == "__main__":
    PAGE.write_text(page())
