"""What an NPU would do with each of a model's calls: where it would run, and its known deviations."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from nbpkg.model_check.sweep.call import OperatorCall, Signature
from nbpkg.model_check.sweep.npu_support import (
    DECOMPOSED,
    NATIVE,
    ArgsAndKwargs,
    Support,
    overload_named,
    worst,
)
from nbpkg.runtime import private, ranks
from nbpkg.runtime.deviations import DEVIATIONS, FALLBACK, UNKNOWN, UNSUPPORTED, Deviation, deviation_of

# Operators that torch uses only under a dispatch mode, or only on the CPU, with those that an NPU gets instead.
_ON_AN_NPU = {
    "aten._ctc_loss.Tensor": "aten._ctc_loss.default",
    "aten._ctc_loss_backward.Tensor": "aten._ctc_loss_backward.default",
    "aten._weight_norm_interface.default": "aten._weight_norm.default",
    "aten._weight_norm_interface_backward.default": "aten._weight_norm.default",
}
# The composites that torch_npu lists, but one of whose parts it does not. A test tries all the others.
_COMPOSITES = "inverse inverse.out linalg_cholesky linalg_cholesky.out slogdet repeat_interleave.self_Tensor"


def placement(call: OperatorCall, support: Support | None) -> str:
    """Returns a call's value in the `npu` column."""
    if call.inner:
        found = {placement(each, support) for each in call.inner.values()}
        return NATIVE if found == {NATIVE} else worst(found)
    if (known := deviation(call)) and known.kind in (FALLBACK, UNSUPPORTED):
        return known.kind
    if support is None:
        return UNKNOWN
    if "." not in call.operator:  # an autograd Function, whose own calls have rows
        return UNKNOWN if call.skip else DECOMPOSED
    if call.operator in _ON_AN_NPU:
        return support.of(_ON_AN_NPU[call.operator])
    return support.of(call.operator, _arguments(call))


def deviation(call: OperatorCall) -> Deviation | None:
    """Returns the known deviation that a call meets, or that one of its inner calls does."""
    own = deviation_of(call.operator, *(_arguments(call) or ())) or deviation_of("", call.arguments.tensors)
    return next(filter(None, map(deviation, call.inner.values())), own)


def deviations_met(calls: Iterable[OperatorCall]) -> list[dict[str, Any]]:
    """Returns each known deviation that a call on any rank meets, with the operators that do."""
    ours = [(known.code, call.operator) for call in calls if (known := deviation(call))]
    met = dict.fromkeys(pair for part in ranks.all_gather(ours) for pair in part)
    return [
        {key: value for key, value in vars(known).items() if key != "applies"} | {"operators": operators}
        for known in DEVIATIONS
        if (operators := [operator for code, operator in met if code == known.code])
    ]


def _arguments(call: OperatorCall) -> ArgsAndKwargs | None:
    """Returns None for a call whose tensors were not copied."""
    return None if call.skip and call.arguments.tensors else call.args_and_kwargs()


@contextmanager
def counting_composite_parts(
    calls: Mapping[Signature, OperatorCall], support: Support | None, device: torch.device
) -> Iterator[Counter[Signature]]:
    """Yields how often each of a collector's `calls` was part of a composite that an NPU has a kernel for.

    An NPU never sees those parts. Autograd decomposes a composite before a dispatch mode sees it, so the
    composites are intercepted at autograd's dispatch key.
    """
    parts: Counter[Signature] = Counter()

    def kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
        before = Counter({signature: call.count for signature, call in calls.items()})
        result = private.call_kernel(operator, "CompositeImplicitAutograd", args, kwargs)
        parts.update(Counter({signature: call.count for signature, call in calls.items()}) - before)
        return result

    library = torch.library.Library("aten", "IMPL")
    try:
        for name in (f"aten::{each}" for each in _COMPOSITES.split()):
            if support and support.listed.get(name) == NATIVE and device.type in ("cpu", "cuda"):
                library.impl(name, partial(kernel, overload_named(name)), f"Autograd{device.type.upper()}")
        yield parts
    finally:
        del library  # which unregisters its kernels
