"""A tiny model of repeated layers with tied weights, which needs only torch."""

import torch
from torch import nn


class Layer(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.up, self.down = nn.Linear(8, width), nn.Linear(width, 8)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, widths=(8, 8), call=lambda layer, x: layer(x), times=1):
        super().__init__()
        self.words, self.spare = nn.Embedding(10, 8), nn.Parameter(torch.ones(3))
        self.layers, self.call, self.times = nn.ModuleList(map(Layer, widths)), call, times

    def forward(self, tokens):
        x = self.words(tokens)
        for layer in list(self.layers) * self.times:
            x = self.call(layer, x)
        return x @ self.words.weight.T


TOKENS = {"tokens": torch.arange(10)}
