"""Train a small MeanFlow model, whose loss takes torch.func.jvp through attention.

    python examples/mean_flow.py
    python examples/mean_flow.py --compare    # also on math, from the same seed

MeanFlow (Geng et al., 2025) learns the average velocity u(z, r, t) between two times of a flow from data to
noise, so that one step generates a sample. The data here are sine waves of random phase.
"""

import argparse
import functools

import torch
from torch import Tensor, nn

import attnx

LENGTH, WIDTH, HEADS = 32, 64, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.projection = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.before_attention(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.projection(attnx.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


class AverageVelocity(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.positions = nn.Linear(3, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH) / 4)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, 1)

    def forward(self, z: Tensor, start: Tensor, end: Tensor) -> Tensor:
        inputs = torch.stack(torch.broadcast_tensors(z, end, end - start), dim=2)
        return self.head(self.blocks(self.embed(inputs) + self.positions)).squeeze(2)


def mean_flow_loss(model: nn.Module, data: Tensor) -> Tensor:
    times = torch.rand(2, len(data), 1, device=data.device)
    start, end, velocity = times.amin(0), times.amax(0), torch.randn_like(data) - data
    # Three in four learn the velocity at one time, which steadies the moving target of the others.
    start = torch.where(torch.rand_like(start) < 0.75, end, start)
    along_the_flow = velocity, torch.zeros_like(start), torch.ones_like(end)
    average, change = torch.func.jvp(model, (data + end * velocity, start, end), along_the_flow)[:2]
    return nn.functional.mse_loss(average, (velocity - (end - start) * change).detach())


def train(steps: int, device: torch.device, batch: int = 16) -> list[float]:
    """The loss of each step."""
    torch.manual_seed(0)
    model = AverageVelocity().to(device)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-3), []
    for _ in range(steps):
        phases = torch.rand(batch, 1, device=device) + torch.arange(LENGTH, device=device) / LENGTH
        loss = mean_flow_loss(model, torch.sin(2 * torch.pi * phases))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compare", action="store_true", help="train on math too")
    chosen = parser.parse_args()
    run = functools.partial(train, chosen.steps, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    curves = {"attnx": run()}
    if chosen.compare:
        with attnx.use_backend("math"):
            curves["math"] = run()
    for step in range(0, chosen.steps, max(chosen.steps // 10, 1)):
        print(f"step {step:4}", *(f"{name} {losses[step]:.4f}" for name, losses in curves.items()), sep="   ")


if __name__ == "__main__":
    main()
