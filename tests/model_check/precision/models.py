"""Small models and helpers for the precision tests."""

import torch
from torch import nn

import nbpkg


def tiny(name="llama", layers=2, **options):
    sizes = {
        "llama": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": layers, "vocab_size": 64},
        "gpt2": {"n_embd": 64, "n_layer": layers, "vocab_size": 64},
    }
    return nbpkg.example(name, **sizes[name] | {"seq_length": 16} | options)


def batch(*shape):
    return torch.randn(shape or (32, 16), generator=torch.Generator().manual_seed(1))


class Does(nn.Module):
    """Runs `function(self, *args)`, and holds the given parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


def around(middle):
    """Puts a module, as "1", between two linear layers."""
    return nn.Sequential(nn.Linear(16, 16), middle, nn.Linear(16, 16))


def squares(output):
    return output.float().square().mean()


def wrong(result):
    return result.failures[["module", "direction", "status"]].to_numpy().tolist()


def dtypes(result, direction="forward"):
    rows = result.table[result.table.direction == direction]
    return dict(zip(rows.module, rows["dtype"], strict=True))


def codes(result):
    return {each.code for each in result.verdict.findings}


def finding(result, code):
    return next(each for each in result.verdict.findings if each.code == code)
