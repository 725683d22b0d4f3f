from functools import partial

import torch
from torch.nn import functional

from tests.kernels.ops.suspects import parts
from tests.kernels.ops.suspects.parts import BACKWARD, HALVES, by_hand


def logsumexp(logits, total=torch.sum):
    top = logits.amax(1)
    return top + total((logits - top[:, None]).exp(), 1).log()


def online(logits):
    top, total = torch.tensor(-torch.inf), 0
    for block in logits.split(max(32, logits.shape[1] // 100), 1):
        higher = torch.maximum(top, block.amax(1))
        top, total = higher, total * (top - higher).exp() + (block - higher[:, None]).exp().sum(1)
    return top + total.log()


def sharded(logits):
    """Joins the results of eight shards of the vocabulary, as tensor parallelism does."""
    return logsumexp(torch.stack([logsumexp(shard) for shard in logits.chunk(8, 1)], 1))


LOG_SUMS = {
    "subtracts no maximum": lambda logits: logits.exp().sum(1).log(),
    "pads the vocabulary with zeros": lambda logits: logsumexp(
        functional.pad(logits, (0, -logits.shape[1] % 128))
    ),
    "reads 65,536 classes at most": lambda logits: logsumexp(logits[:, :65_536]),
}


def fused(
    logits, target, ignore_index, reduction, label_smoothing, log_sum=logsumexp, total=torch.sum, fault=None
):
    dtype, classes = logits.dtype, logits.shape[1]
    log_sum = LOG_SUMS.get(fault, log_sum)
    if fault == "sums exponentials in the dtype":
        log_sum = partial(logsumexp, total=partial(parts.sum_kept_in, dtype, block=64))
    if fault == "sums losses in the dtype":
        total = partial(parts.sum_kept_in, dtype)
    counted = target != (-100 if fault == "has a fixed ignore_index" else ignore_index)
    if fault == "keeps targets in 16 bits":
        target = target % 65_536
    count = len(target) if fault == "counts ignored tokens in the mean" else counted.sum()
    divisor = count if reduction == "mean" else 1
    others = classes - 1 if fault == "smooths over the other classes alone" else classes
    soft_target = torch.full(logits.shape, label_smoothing / others)
    soft_target[torch.arange(len(target)), target.clamp(min=0)] = 1 - label_smoothing / others * (classes - 1)

    def kernel(wide):
        log_p = wide - log_sum(wide)[:, None]
        losses = -(soft_target * log_p).sum(1) * counted * (1.02 if fault == "is 2% too large" else 1)

        def backward(gradient):
            p = log_p.exp()
            if fault == "drops probabilities under 2⁻¹²":
                p = p.where(p > 2**-12, 0)
            goal = (soft_target > 0.5).float() if fault == "does not smooth the gradient" else soft_target
            if fault == "assumes an incoming gradient of 1":
                gradient = torch.ones_like(gradient)
            rows = torch.ones_like(counted) if fault == "gives ignored tokens a gradient" else counted
            return [(p - goal) * (rows * gradient / divisor)[:, None]]

        return losses if reduction == "none" else total(losses, 0) / divisor, backward

    return by_hand(kernel, logits)


def from_rounded_log_probabilities(logits, target, ignore_index, reduction, label_smoothing):
    """Keeps only the log-probabilities, in the dtype, for its backward, as torch_npu does."""
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    counted = target != ignore_index
    soft_target = functional.one_hot(target.clamp(min=0), logits.shape[1]) * (1 - label_smoothing)
    soft_target = soft_target + label_smoothing / logits.shape[1]

    def kernel(wide):
        kept = parts.rounded(wide.log_softmax(1), logits.dtype)
        share = counted / (counted.sum() if reduction == "mean" else 1)
        loss = functional.cross_entropy(wide, target, **options)
        return loss, lambda gradient: [(kept.exp() - soft_target) * (share * gradient)[:, None]]

    return by_hand(kernel, logits)


CORRECT = {
    "online softmax": partial(fused, log_sum=online),
    "split vocabulary": partial(fused, log_sum=sharded, total=parts.split_sum),
    "serial sums": partial(fused, log_sum=partial(logsumexp, total=parts.serial_sum), total=parts.serial_sum),
    "rounded log-probabilities": from_rounded_log_probabilities,
}
BROKEN = parts.faults(
    fused,
    {
        "subtracts no maximum": {"logits": "large"},
        "pads the vocabulary with zeros": {"vocabulary": 129},
        "reads 65,536 classes at most": {"vocabulary": 151_936},
        "keeps targets in 16 bits": {"vocabulary": 151_936},
        "sums exponentials in the dtype": {"vocabulary": 151_936},
        "sums losses in the dtype": {"tokens": 8195},
        "has a fixed ignore_index": {"ignored": "class_0"},
        "counts ignored tokens in the mean": {"ignored": "minus_100"},
        "smooths over the other classes alone": {"label_smoothing": 0.1, "vocabulary": 7},
        "is 2% too large": {"reduction": "none"},
        "drops probabilities under 2⁻¹²": BACKWARD | {"vocabulary": 1000},
        "does not smooth the gradient": BACKWARD | {"label_smoothing": 0.1},
        "assumes an incoming gradient of 1": BACKWARD,
        "gives ignored tokens a gradient": BACKWARD | {"ignored": "minus_100"},
    },
    {"sums exponentials in the dtype": HALVES, "sums losses in the dtype": HALVES},
)
