"""Train a small causal transformer through attnx, with ALiBi and dropout, and show where the calls went.

    python -m examples.train_transformer                          # 2 heads of size 64
    python -m examples.train_transformer --heads 8 --head-size 16
    python -m examples.train_transformer --compare                # and the same model on the `math` backend

Each sequence repeats a random motif of its own. The model has no position embedding, and no token says
anything about the next, so the loss can only fall if attention looks back at the sequence so far.
"""

import argparse
import logging
import math
import statistics
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import attnx

VOCABULARY = 32
MOTIF_LENGTH = 4
LAYERS = 2
DROPOUT = 0.1
REPORTS = 10


class Block(nn.Module):
    slopes: Tensor

    def __init__(self, heads: int, head_size: int) -> None:
        super().__init__()
        width = heads * head_size
        self.heads = heads
        self.register_buffer("slopes", attnx.alibi_slopes(heads))
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = attnx.scaled_dot_product_attention(
            query,
            key,
            value,
            is_causal=True,
            alibi_slopes=self.slopes,
            dropout_p=DROPOUT if self.training else 0.0,
        )
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def make_model(heads: int, head_size: int) -> nn.Module:
    width = heads * head_size
    blocks = [Block(heads, head_size) for _ in range(LAYERS)]
    return nn.Sequential(
        nn.Embedding(VOCABULARY, width), *blocks, nn.LayerNorm(width), nn.Linear(width, VOCABULARY)
    )


def make_batch(size: int, length: int, generator: torch.Generator) -> Tensor:
    motifs = torch.randint(VOCABULARY, (size, MOTIF_LENGTH), generator=generator)
    return motifs[:, torch.arange(length + 1) % MOTIF_LENGTH]


def train(heads: int, head_size: int, steps: int, device: torch.device) -> list[float]:
    """The loss at each step. Weights, data and dropout masks all follow from fixed seeds."""
    torch.manual_seed(0)
    data = torch.Generator().manual_seed(1)
    on_gpu = device.type == "cuda"
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    batch_size, length = (32, 256) if on_gpu else (16, 24)
    model = make_model(heads, head_size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(steps):
        tokens = make_batch(batch_size, length, data).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16):
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def print_curves(curves: dict[str, list[float]], steps: int) -> None:
    print(f"\nMean loss; guessing gives {math.log(VOCABULARY):.3f}.")
    print("  to step" + "".join(f"{name:>9}" for name in curves))
    stride = math.ceil(steps / REPORTS)
    for start in range(0, steps, stride):
        means = (statistics.fmean(losses[start : start + stride]) for losses in curves.values())
        print(f"{min(start + stride, steps):>9}" + "".join(f"{mean:>9.3f}" for mean in means))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--head-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--compare", action="store_true", help="also train on `math`, the plain formula")
    arguments = parser.parse_args(argv)
    settings = (arguments.heads, arguments.head_size, arguments.steps)
    if min(settings) < 1:
        parser.error("--heads, --head-size and --steps must be at least 1")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    # attnx logs each routing decision once.
    logging.basicConfig(stream=sys.stdout, format="%(name)s: %(message)s")
    logging.getLogger("attnx").setLevel(logging.INFO)

    curves = {"attnx": train(*settings, device)}
    if arguments.compare:
        # attnx's own backends draw the same dropout mask from the same seed, so only rounding differs.
        with attnx.use_backend("math"):
            curves["math"] = train(*settings, device)
    print_curves(curves, arguments.steps)
    if arguments.compare:
        gap = max(abs(ours - plain) for ours, plain in zip(*curves.values(), strict=True))
        print(f"\nAt no step do the two losses differ by more than {gap:.2g}.")


if __name__ == "__main__":
    main()
