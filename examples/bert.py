"""Sentence embeddings from a BERT whose attention runs in oprkit, checked against Transformers' own.

    python examples/bert.py [MODEL] [--device cpu|cuda]

MODEL is a name on the Hugging Face hub, or a folder. The CPU runs in float32, a GPU in float16.
"""

import argparse
import copy

import torch
from transformers import AutoModel, AutoTokenizer, BertModel

import oprkit as ok

SENTENCES = [
    "Hi.",
    "The cat sat on the mat.",
    "A kitten is resting on a rug by the door.",
    "Interest rates rose for the third time this year, and the bond market had seen it coming.",
    "Attention lets every token of a sentence look at every other one, and weigh what it finds there. " * 10,
]
MAX_DIFFERENCE_IN_FLOAT32 = 1e-4
MIN_COSINE_IN_FLOAT16 = 0.999


class OprkitAttention(torch.nn.Module):
    """Stands in for a BertAttention: its four projections, attention and residual are one operator."""

    def __init__(self, handle: ok.Handle, original: torch.nn.Module, mask: torch.Tensor) -> None:
        super().__init__()
        linears = (original.self.query, original.self.key, original.self.value, original.output.dense)
        width, heads = linears[0].in_features, original.self.num_attention_heads
        self.operator = handle.create_operator(
            "MultiHeadAttnForward",
            num_heads=heads,
            **dict.fromkeys(("embedding_size", "k_size", "v_size"), width),
            **{f"{part}proj_size": width for part in "qkvo"},
            **{f"{part}bias": True for part in "qkvo"},
            sm_scaler=(width // heads) ** -0.5,
            attn_mask_type="CUDNN_STYLE_MASK",
            tensor_combination_type="ONLY_MASK",
            reslink=True,
            training=False,
        )
        # oprkit's matrices are (input, output), the transpose of torch's.
        self.weights = torch.cat([each.weight.T.flatten() for each in linears] + [each.bias for each in linears])
        self.mask, self.norm = mask, original.output.LayerNorm

    def forward(self, hidden: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor, None]:
        inputs = (hidden, hidden, hidden, self.weights, self.mask)
        self.layouts = self.operator.deduce_layout(*inputs)
        out = torch.empty_like(hidden)
        workspace_bytes = self.operator.get_workspace_in_bytes(**self.layouts)
        workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=hidden.device)
        self.operator.exec(*inputs, out=out, workspace=workspace)
        return self.norm(out), None


def padding_mask(attention_mask: torch.Tensor) -> torch.Tensor:
    """lo[L], hi[L], q_len[N], k_len[N]: every query may see every key, up to its sentence's length."""
    lengths, everywhere = attention_mask.sum(1), torch.ones_like(attention_mask[0])
    return torch.cat([0 * everywhere, len(everywhere) * everywhere, lengths, lengths]).int()


def embed(model: BertModel, tokens: dict[str, torch.Tensor]) -> torch.Tensor:
    """The mean over each sentence's tokens, at unit length."""
    hidden = model(**tokens).last_hidden_state.float() * tokens["attention_mask"][..., None]
    return torch.nn.functional.normalize(hidden.sum(1))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--device", help="default: the GPU, if there is one")
    options = parser.parse_args()
    try:
        handle = ok.create_handle(options.device)
        reference = AutoModel.from_pretrained(options.model, dtype=torch.float32).to(str(handle.device))
    except (OSError, ok.OprkitError) as error:
        parser.error(str(error))
    if not isinstance(reference, BertModel):
        parser.error(f"{options.model} is a {type(reference).__name__}; this example needs a BertModel")
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
    tokens = tokenizer(SENTENCES, padding=True, truncation=True, return_tensors="pt").to(reference.device)

    on_cpu = handle.device.kind == "cpu"
    model = copy.deepcopy(reference).to(torch.float32 if on_cpu else torch.float16)
    for layer in model.encoder.layer:
        layer.attention = OprkitAttention(handle, layer.attention, padding_mask(tokens["attention_mask"]))
    ours, theirs = embed(model, tokens), embed(reference, tokens)
    handle.synchronize()

    attention = model.encoder.layer[0].attention
    print(attention.operator.explain(**attention.layouts), "\n")
    cosines, difference = (ours * theirs).sum(1), (ours - theirs).abs().max().item()
    for sentence, length, cosine in zip(SENTENCES, tokens["attention_mask"].sum(1), cosines, strict=True):
        print(f"{length:4} tokens, cosine {cosine:.6f}  {sentence[:60]}")
    print(f"Largest difference from Transformers: {difference:.1e}")
    if not (difference <= MAX_DIFFERENCE_IN_FLOAT32 if on_cpu else cosines.min() >= MIN_COSINE_IN_FLOAT16):
        raise SystemExit("The embeddings do not match.")


if __name__ == "__main__":
    main()
