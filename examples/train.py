"""Trains a small byte-level transformer twice, with oprkit's attention and with PyTorch's, and compares the losses.

    python examples/train.py [TEXT_FILE] [--steps N] [--device cpu|cuda]

The text is Python's own language reference unless a file is given. A GPU trains under bfloat16 autocast.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import oprkit as ok
import oprkit.torch

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 128, 2, 2, 64, 16
MAX_GAP = 0.02
"""Between the two mean losses of any tenth of the run, as a share of PyTorch's."""


class Block(nn.Module):
    def __init__(self, attention: type[nn.MultiheadAttention]) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), attention(WIDTH, HEADS, batch_first=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.register_buffer("future", torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).triu(1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        x = x + self.attention(normed, normed, normed, attn_mask=self.future, is_causal=True, need_weights=False)[0]
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, attention: type[nn.MultiheadAttention]) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.Sequential(
            *(Block(attention) for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.layers(self.embedding(tokens) + self.positions)


def train(attention: type[nn.MultiheadAttention], text: torch.Tensor, steps: int) -> torch.Tensor:
    """Each step's loss. The seed gives both runs the same weights and batches."""
    torch.manual_seed(0)
    model, losses = Model(attention).to(text.device), []
    optimizer, windows = torch.optim.AdamW(model.parameters(), 2e-3), text.unfold(0, CONTEXT + 1, 1)
    for _ in range(steps):
        tokens = windows[torch.randint(len(windows), (BATCH,))].long()
        with torch.autocast("cuda", torch.bfloat16, enabled=text.is_cuda):
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", help="default: the GPU, if there is one")
    options = parser.parse_args()
    try:
        device = str(ok.create_handle(options.device).device)
        data = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    except (OSError, ok.OprkitError) as error:
        parser.error(str(error))
    if len(data) <= CONTEXT or options.steps < 10:
        parser.error(f"it needs over {CONTEXT} bytes of text, and at least 10 steps")

    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
    runs = [train(each, text, options.steps) for each in (oprkit.torch.MultiheadAttention, nn.MultiheadAttention)]
    print(f"{len(data):,} bytes on {device}; mean loss in nats a byte\n{'up to step':>10}{'oprkit':>9}{'PyTorch':>9}")
    gaps = []
    for steps in torch.arange(options.steps).tensor_split(10):
        ours, theirs = (losses[steps].mean().item() for losses in runs)
        gaps.append(abs(ours - theirs) / theirs)
        print(f"{steps[-1] + 1:10}{ours:9.4f}{theirs:9.4f}")
    if not all(gap <= MAX_GAP for gap in gaps):
        raise SystemExit("The loss curves differ.")
    print(f"The curves agree within {max(gaps):.2%}.")


if __name__ == "__main__":
    main()
