"""Dispatch modes that simulate devices which save other tensors for backward than the CPU does.

Each is right. With `error`, its backward is that much too large. Other dtypes are left alone, for the reference.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class OtherForm(TorchDispatchMode):
    """`pack` changes the outputs of `forward`, and `unpack` the arguments of `backward`, by name."""

    def __init__(self, forward, backward, pack, unpack, dtype=torch.float32, error=0.0):
        super().__init__()
        self.forward, self.backward, self.pack, self.unpack = forward, backward, pack, unpack
        self.dtype, self.error = dtype, error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._overloadpacket not in (self.forward, self.backward) or args[0].dtype != self.dtype:
            return func(*args, **kwargs or {})
        named = {each.name: each.default_value for each in func._schema.arguments}
        named |= dict(zip(named, args, strict=False)) | (kwargs or {})
        if func._overloadpacket is self.forward:
            return self.pack(func(*named.values()), named, func)
        result = func(*(named | self.unpack(named)).values())
        return tree_map_only(torch.Tensor, lambda each: each * (1 + self.error), result)


def _last_of_equals(outputs, named, func):
    """Ties go to the last element of a window, and the indices are kept as negative floats."""
    x, *options = named.values()
    nudged = x.double() + 1e-12 * torch.arange(x[0, 0].numel()).view(x.shape[2:])
    return outputs[0], -func(nudged, *options)[1].float().flatten()


def _from_floats(named):
    return {"indices": -named["indices"].long().view(named["grad_output"].shape)}


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def _ctc(x):
    scores = x.flatten(2).permute(2, 0, 1).float().log_softmax(-1)
    lengths = torch.full((len(x),), 12), torch.full((len(x),), 2)
    return functional.ctc_loss(scores[:12], torch.tensor([[1, 2]] * len(x)), *lengths, reduction="none")


def _nll(x):
    return functional.nll_loss(x.flatten(1), torch.arange(len(x)), reduction="mean")


# A maker of the layer, then the arguments of OtherForm.
FORMS = {
    "batch norm saves the variance": (
        lambda: nn.BatchNorm2d(8), aten.native_batch_norm, aten.native_batch_norm_backward,
        lambda out, named, _: (out[0], out[1], out[2].float() ** -2),
        lambda named: {"save_invstd": named["save_invstd"].rsqrt().to(named["save_mean"].dtype)},
    ),
    "layer norm saves one flat tensor": (
        lambda: nn.LayerNorm(10), aten.native_layer_norm, aten.native_layer_norm_backward,
        lambda out, named, _: (out[0], torch.cat([out[1].flatten(), out[2].flatten()]), out[0].new_empty(0)),
        lambda named: dict(zip(["mean", "rstd"], named["mean"].view(2, *named["input"].shape[:-1], 1), strict=True)),
    ),
    "group norm swaps its statistics": (
        lambda: nn.GroupNorm(2, 8), aten.native_group_norm, aten.native_group_norm_backward,
        lambda out, named, _: (out[0], out[2], out[1]),
        lambda named: {"mean": named["rstd"], "rstd": named["mean"]},
    ),
    "log_sigmoid saves its input": (
        nn.LogSigmoid, aten.log_sigmoid_forward, aten.log_sigmoid_backward,
        lambda out, named, _: (out[0], named["self"].detach()),
        lambda named: {"buffer": (-named["buffer"].abs()).exp()},
    ),
    "max pooling takes the last of equals": (
        lambda: nn.MaxPool2d(3, 2, 1), aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward,
        _last_of_equals, _from_floats,
    ),
    "adaptive max pooling takes the last of equals": (
        lambda: nn.AdaptiveMaxPool2d((4, 13)), aten.adaptive_max_pool2d, aten.adaptive_max_pool2d_backward,
        _last_of_equals, _from_floats,
    ),
    "nll_loss saves a reciprocal": (
        lambda: Applying(_nll), aten.nll_loss_forward, aten.nll_loss_backward,
        lambda out, named, _: (out[0], 1 / out[1]),
        lambda named: {"total_weight": 1 / named["total_weight"]},
    ),
    "CTC saves its table reversed": (
        lambda: Applying(_ctc), aten._ctc_loss, aten._ctc_loss_backward,
        lambda out, named, _: (out[0], out[1].flip(1)),
        lambda named: {"log_alpha": named["log_alpha"].flip(1)},
    ),
}  # fmt: skip
