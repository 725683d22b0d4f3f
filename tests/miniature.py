"""A tiny language model whose source has the awkward habits of Megatron's, and a table that cuts it."""

from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional

from nbpkg import BlockAdapter, MethodLocation, ParamSource

WIDTH, WORDS = 8, 20


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.drop = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3)

    def forward(self, hidden, angles, gate):
        return hidden + self.drop(torch.tanh(self.mix(hidden * angles.cos()))) * gate


class Stack(nn.Module):
    def __init__(self, depth, first_stage):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(depth))
        self.last_norm = nn.LayerNorm(WIDTH)
        self.first_stage, self.input_tensor, self.calls = first_stage, None, 0

    def forward(self, hidden, angles=None, *, gate=1.0):
        """Runs the layers, and then self.last_norm."""
        if not self.first_stage:
            hidden = self.input_tensor
        # self.last_norm comes after this loop.
        with nullcontext():
            for layer in self.layers:
                hidden = layer(
                    hidden,  # not self.last_norm yet
                    angles,
                    gate,
                )
            if self.training:
                self.calls += 1
            hidden = hidden * 0.75
        if self.last_norm is not None:
            hidden = self.last_norm(hidden)
            hidden = hidden + 0.125
        else:
            hidden = hidden * 3
        if not self.layers and not self.last_norm:
            hidden = hidden.clone()
        return hidden


class Model(nn.Module):
    def __init__(self, tied=True, depth=2, first_stage=True, second_guess=False):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.stack = Stack(depth, first_stage)
        self.head = None if tied else nn.Linear(WIDTH, WORDS, bias=False)
        self.guess = nn.Linear(WIDTH, WIDTH) if second_guess else None
        self.stretch = 1.0

    def forward(self, tokens, labels=None, *, gate=1.0, smoothing=0.0):
        start = self.words(tokens)
        angles = \
            torch.arange(tokens.shape[1])[:, None].to(start) * self.stretch  # fmt: skip
        hidden = self.stack(start, angles, gate=gate)
        table = self.words.weight
        if self.head is not None:
            table = self.head.weight
        if self.guess is not None:
            hidden = hidden + self.guess(start * angles.sin())
        logits = hidden @ table.T
        if labels is None:
            return logits
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=smoothing)


def build(cls=Model, **options):
    torch.manual_seed(0)
    return cls(**options), batch()


def batch(size=2, length=5):
    return {"tokens": torch.randint(WORDS, (size, length)), "labels": torch.randint(WORDS, (size, length))}


def adapter(name, path, start, end, returns, takes, module="", owns=(), more=None, cut_mode=False):
    where = MethodLocation(["no_such_package.Model", path], start, end, cut_mode)
    return BlockAdapter(name, where, returns, more, module, list(owns), takes)


def table(**changes):
    """The right table. `changes` maps a block's name to new fields, or to None to leave it out."""
    model, stack, hidden = f"{__name__}.Model", f"{__name__}.Stack", ParamSource("hidden")
    tokens, labels = (ParamSource(name, from_forward=False) for name in ("tokens", "labels"))
    from_start = [ParamSource("hidden", "start"), ParamSource("angles")]
    adapters = [
        adapter("embed", model, None, "angles =", ["start", "angles"], [tokens], owns=["words"]),
        adapter("layers", stack, None, "self.calls += 1", ["hidden"], from_start, "stack", ["layers"]),
        adapter(
            "norm", stack, "self.last_norm", "self.last_norm", ["hidden"], [hidden], "stack", ["last_norm"]
        ),
        adapter(
            "head", model, None, "self.stack(", ["loss"], [hidden, labels], "", ["head"], ["hidden"], True
        ),
    ]
    kept = [each for each in adapters if changes.get(each.block_name, {}) is not None]
    return [_changed(each, **changes.get(each.block_name, {})) for each in kept]


def _changed(original, **fields):
    where = {name: fields.pop(name) for name in vars(original.method_location) if name in fields}
    return replace(original, method_location=replace(original.method_location, **where), **fields)


def loss_and_gradients(model, call, seed=1):
    """An account of a step that owes nothing to nbpkg's proof."""
    model.zero_grad()
    torch.manual_seed(seed)
    output = call()
    (output.loss if hasattr(output, "loss") else output).float().mean().backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {"output": (output.loss if hasattr(output, "loss") else output).detach(), **gradients}


def assert_reproduces(model, inputs, blocks):
    expected = loss_and_gradients(model, lambda: model(**inputs))
    assert len(expected) > 1
    torch.testing.assert_close(loss_and_gradients(model, blocks.run), expected, rtol=0, atol=0)
    assert blocks.proof == "bit for bit"
