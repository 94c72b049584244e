"""Train a small transformer twice, with PyTorch's linear layers and with rooftune's, and compare loss and step time.

Usage: transformer.py [--tiny]. Without a GPU, give --tiny.
"""

import copy
import statistics
import sys
import time

import torch
from torch import nn
from torch.nn import functional

import rooftune

TOKENS = 64


class Linear(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x):
        return rooftune.matmul(x, self.weight.T, bias=self.bias)


def swap_linear_layers(module):
    for name, child in module.named_children():
        setattr(module, name, Linear(child) if isinstance(child, nn.Linear) else swap_linear_layers(child))
    return module


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.before(x).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.after(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def train(model, batches):
    """The loss of each step, and the median step's seconds."""
    optimiser, losses, seconds = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), [], []
    for tokens in batches:
        start = time.perf_counter()
        loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def main(width, layers, rows, length, steps):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    blocks = [Block(width) for _ in range(layers)]
    model = nn.Sequential(nn.Embedding(TOKENS, width), *blocks, nn.LayerNorm(width), nn.Linear(width, TOKENS))
    batches = (torch.randint(1, 4, (steps, rows, length + 1)).cumsum(-1) % TOKENS).to(device)  # a random walk
    ours, our_step = train(swap_linear_layers(copy.deepcopy(model)).to(device), batches)
    theirs, their_step = train(model.to(device), batches)
    print("step   PyTorch  rooftune")
    for step in range(0, steps, max(1, steps // 10)):
        print(f"{step:4}  {theirs[step]:8.5f}  {ours[step]:8.5f}")
    print(f"  ms  {their_step * 1e3:8.2f}  {our_step * 1e3:8.2f}")
    print(f"largest gap between the losses: {max(abs(x - y) for x, y in zip(ours, theirs, strict=True)):.1e}")


if __name__ == "__main__":
    main(*((64, 1, 4, 16, 10) if "--tiny" in sys.argv else (1024, 4, 16, 256, 30)))
