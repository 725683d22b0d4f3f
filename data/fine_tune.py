"""Fine-tunes the last three layers of a language model. `--port` replaces one activation by a tiled kernel."""

import argparse
import re

import torch

import nbpkg

STEPS, LONG_STEP, TILE = 12, 8, 32


class Tiled(torch.nn.Module):
    """Works on tiles of tokens. With its bug, it leaves the tokens after the first tile as they are."""

    def __init__(self, activation: torch.nn.Module, has_bug: bool) -> None:
        super().__init__()
        self.activation, self.has_bug = activation.forward, has_bug

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        first, *rest = x.split(TILE, dim=-2)
        tails = [tile if self.has_bug else self.activation(tile) for tile in rest]
        return torch.cat([self.activation(first), *tails], dim=-2)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a hub name or a folder")
parser.add_argument("--port", choices=["buggy", "fixed"])
args = parser.parse_args()

device = nbpkg.choose_device()
model, text = nbpkg.example(args.model, micro_batch=STEPS, seq_length=48)
model.to(device, torch.float32).requires_grad_(False)
model.eval()  # no dropout, whose random values differ between devices
layers = max((each for each in model.modules() if isinstance(each, torch.nn.ModuleList)), key=len)[-3:]
layers.requires_grad_(True)
if args.port:
    layer = layers[len(layers) // 2]
    name = next(name for name, each in layer.named_modules() if re.search("LU", type(each).__name__))
    layer.set_submodule(name, Tiled(layer.get_submodule(name), has_bug=args.port == "buggy"))

optimizer = torch.optim.AdamW(layers.parameters(), lr=2e-4)
for step in range(STEPS):
    tokens = text["input_ids"][step : step + 1, : 48 if step == LONG_STEP else 24].to(device)
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
