"""cross_entropy: torch's, for logits of (tokens, vocabulary) and one class for each token."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nbpkg.kernels.inputs import random_tensor
from nbpkg.kernels.kernel import Kernel
from nbpkg.kernels.ops.common import TRAINING_DTYPES, upcast, vendor_module

_IGNORED = -100
_SIZES = {"normal": 1.0, "spread": 4.0, "large": 64.0}  # the exponentials of large logits overflow float32


def inputs(
    tokens: int, vocabulary: int, logits: str, ignored: str, reduction: str, label_smoothing: float
) -> tuple[Any, ...]:
    """Returns targets that begin with the last class, so that at least one token counts."""
    scores = random_tensor((tokens, vocabulary), torch.float32) * _SIZES[logits]
    target = torch.randint(vocabulary, (tokens,))
    ignore_index = 0 if ignored == "class_0" else _IGNORED
    if ignored != "none":
        target[1::3] = ignore_index
    target[:1] = vocabulary - 1
    return scores, target, ignore_index, reduction, label_smoothing


class _RoundedLogSoftmax(torch.autograd.Function):
    """Works in float32, but stores its result in the logits' dtype, for its backward too, as torch_npu does."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        log_probs = logits.float().log_softmax(-1).to(logits.dtype)
        ctx.save_for_backward(log_probs)
        return log_probs.to(torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (log_probs,) = ctx.saved_tensors
        return (gradient - log_probs.float().exp() * gradient.sum(-1, keepdim=True)).to(log_probs.dtype)


def reference(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, label_smoothing: float
) -> Tensor:
    """May round the log-probabilities, and adds them up in float32."""
    counted = target != ignore_index
    nll = -_RoundedLogSoftmax.apply(logits)
    losses = nll.gather(1, target.where(counted, 0)[:, None])[:, 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * nll.mean(-1)
    losses = losses.where(counted, 0)
    if reduction == "sum":
        losses = losses.sum()
    elif reduction == "mean":
        losses = losses.sum() / counted.sum()
    return losses.to(logits.dtype)


def portable(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, label_smoothing: float
) -> Tensor:
    loss = functional.cross_entropy(
        upcast(logits),
        target,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss.to(logits.dtype)


def torch_npu(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, label_smoothing: float
) -> Tensor:
    limits = {
        "at most 200,000 tokens": len(logits) <= 200_000,
        "targets that are all classes, so none of −100": bool((target >= 0).all()),
        "a label_smoothing below 1": label_smoothing < 1,
    }
    if logits.requires_grad:
        limits["no label smoothing for a gradient"] = not label_smoothing
        limits["the default ignore_index for a mean's gradient"] = (
            reduction != "mean" or ignore_index == _IGNORED
        )
    module = vendor_module("torch_npu", logits, limits)
    loss = module.npu_cross_entropy_loss(
        logits, target, reduction=reduction, ignore_index=ignore_index, label_smoothing=label_smoothing
    )[0]
    return loss if reduction == "none" else loss.reshape(())


KERNEL = Kernel(
    "cross_entropy",
    inputs=inputs,
    reference=reference,
    keywords=["ignore_index", "reduction", "label_smoothing"],
    axes={
        "tokens": [8, 1, 33],
        "vocabulary": [64, 7, 129, 1000],
        "logits": ["normal", "spread"],
        "ignored": ["none", "minus_100", "class_0"],
        "reduction": ["mean", "sum", "none"],
        "label_smoothing": [0.0, 0.1],
        "dtype": TRAINING_DTYPES,
    },
    backends={"torch": portable, "torch_npu": torch_npu},
    corners=[
        {"tokens": 33, "logits": "large", "direction": "forward", "dtype": TRAINING_DTYPES},
        {"tokens": 2, "vocabulary": [50_257, 151_936], "reduction": "none", "dtype": TRAINING_DTYPES},
        {"tokens": 2, "vocabulary": 32_000, "label_smoothing": 0.1, "dtype": TRAINING_DTYPES},
        {"tokens": 8195, "vocabulary": 16, "dtype": TRAINING_DTYPES},
    ],
)
