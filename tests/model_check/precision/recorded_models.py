"""Models for the two ends of a recording, some with a fault that shows only on an NPU."""

import torch
from torch import nn


class Skewed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward = backward
        return x * forward

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.backward, None, None


def skew(module, forward=1.0, backward=1.0, only_on=None):
    """Plants a fault: the module's output, or the gradient that it passes back, is off by a factor."""

    def hook(_, args, output):
        return Skewed.apply(output, forward, backward) if only_on in (None, output.device.type) else output

    return module.register_forward_hook(hook)


class Noise(nn.Module):
    def forward(self, x):
        return x * (torch.rand_like(x) + 0.5)


def correct():
    """Its numbers come from a formula, so that they are the same with every torch."""
    layers = [nn.Embedding(12, 8), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(0.5), Noise()]
    model = nn.Sequential(*layers, nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 3))
    return _by_formula(model), torch.arange(10).view(2, 5)


def convolving():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2))
    return _by_formula(model), (torch.arange(144).view(2, 2, 6, 6) ** 2 * 41 % 103 - 51) / 37


def new_adapter():
    """Its last layer is all zeros."""
    model = _by_formula(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Linear(4, 2)))
    for parameter in model[3].parameters():
        parameter.data.zero_()
    return model, (torch.arange(24).view(6, 4) ** 2 * 41 % 103 - 51) / 37


def _by_formula(model):
    for index, parameter in enumerate(model.parameters()):
        steps = torch.arange(parameter.numel()).view(parameter.shape) + index
        parameter.data = (steps * steps * 37 % 101 - 50) / 71
    return model


def wrong_forward():
    model, inputs = correct()
    skew(model[5], forward=1.001, only_on="npu")
    return model, inputs


def wrong_backward():
    model, inputs = correct()
    skew(model[6], backward=1.2, only_on="npu")
    return model, inputs
