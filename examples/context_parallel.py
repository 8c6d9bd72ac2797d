"""Train a small causal model with each sequence split across the ranks.

    torchrun --standalone --nproc-per-node 2 -m examples.context_parallel
    torchrun --standalone --nproc-per-node 4 -m examples.context_parallel --strategy ulysses

It runs on NCCL with one GPU a rank, or on gloo without GPUs. Without dropout the losses are the same for any
number of ranks, up to rounding.
"""

import argparse
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import attnx
from attnx.distributed import context_parallel_attention, shard

VOCABULARY, MOTIF_LENGTH = 32, 4
BATCH, HEADS, HEAD_SIZE = 8, 4, 16
WIDTH = HEADS * HEAD_SIZE
LAYOUT = "zigzag"


class Model(nn.Module):
    """One attention layer with ALiBi, which counts positions in the whole sequence, and learned sinks."""

    slopes: Tensor

    def __init__(self, mesh: DeviceMesh, strategy: str) -> None:
        super().__init__()
        self.mesh, self.strategy = mesh, strategy
        self.register_buffer("slopes", attnx.alibi_slopes(HEADS))
        self.sinks = nn.Parameter(torch.zeros(HEADS))
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = (
            self.qkv(self.embedding(tokens)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = context_parallel_attention(
            query,
            key,
            value,
            mesh=self.mesh,
            strategy=self.strategy,
            layout=LAYOUT,
            is_causal=True,
            alibi_slopes=self.slopes,
            sinks=self.sinks,
        )
        return self.head(attended.transpose(1, 2).flatten(2))


def train(mesh: DeviceMesh, strategy: str, length: int, steps: int) -> Iterator[float]:
    """Yields each step's loss over the whole sequence. Each sequence repeats a random motif."""
    device = torch.device(mesh.device_type)
    torch.manual_seed(0)  # the ranks of a mesh must see the same batches
    # DDP averages the ranks' gradients, which with a mean loss on each gives the whole sequence's.
    model = nn.parallel.DistributedDataParallel(
        Model(mesh, strategy).to(device), process_group=mesh.get_group()
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(steps):
        text = torch.randint(VOCABULARY, (BATCH, MOTIF_LENGTH))[:, torch.arange(length + 1) % MOTIF_LENGTH]
        # Shift before sharding, since a chunk's last label is another rank's token.
        tokens, labels = (
            shard(x, mesh, dim=1, layout=LAYOUT).to(device) for x in (text[:, :-1], text[:, 1:])
        )
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total, group=mesh.get_group())
        yield float(total) / mesh.size()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with each sequence split across the ranks.")
    parser.add_argument("--strategy", choices=("ring", "ulysses"), default="ring")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with: torchrun --standalone --nproc-per-node 2 -m examples.context_parallel")
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # With gloo beside NCCL, the ranks compare their calls without waiting for the GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo")
    try:
        mesh = init_device_mesh("cuda" if has_gpus else "cpu", (dist.get_world_size(),))
        for step, loss in enumerate(train(mesh, options.strategy, options.length, options.steps), 1):
            if dist.get_rank() == 0 and (step % 5 == 0 or step in (1, options.steps)):
                print(f"step {step}: loss {loss:.4f} on {mesh.size()} {mesh.device_type} ranks")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
