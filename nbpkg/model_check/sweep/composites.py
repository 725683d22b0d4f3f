"""Calls that an NPU is never asked for, because it has a kernel for the composite operator that makes them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from nbpkg.model_check.sweep.call import Call, Identity
from nbpkg.model_check.sweep.support import NATIVE, Support, overload_named
from nbpkg.runtime import private

# Of the composites that torch_npu lists, those with a part that it does not. A test tries all the others.
_COMPOSITES = "inverse inverse.out linalg_cholesky linalg_cholesky.out slogdet repeat_interleave.self_Tensor"


@contextmanager
def counting_parts(
    calls: Mapping[Identity, Call], support: Support | None, device: torch.device
) -> Iterator[Counter[Identity]]:
    """Yields how often each of a collector's `calls` was made inside such a composite.

    Autograd decomposes those before a dispatch mode sees them, so they are intercepted at its dispatch key.
    """
    inside: Counter[Identity] = Counter()

    def kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
        before = Counter({identity: call.count for identity, call in calls.items()})
        result = private.call_kernel(operator, "CompositeImplicitAutograd", args, kwargs)
        inside.update(Counter({identity: call.count for identity, call in calls.items()}) - before)
        return result

    library = torch.library.Library("aten", "IMPL")
    try:
        for name in (f"aten::{each}" for each in _COMPOSITES.split()):
            if support and support.listed.get(name) == NATIVE and device.type in ("cpu", "cuda"):
                library.impl(name, partial(kernel, overload_named(name)), f"Autograd{device.type.upper()}")
        yield inside
    finally:
        del library  # which takes its kernels away
