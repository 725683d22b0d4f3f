"""What makes a run on the CPU a fair, high-precision twin of the run under test."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nbpkg.runtime.devices import float64_by_default
from nbpkg.runtime.private import TorchDispatchMode, tree_map_only


def without_randomness(model: nn.Module) -> None:
    """Dropout differs between devices, so it is off. Batch statistics and recurrent layers stay in training."""
    model.eval()
    for module in model.modules():
        module.training = hasattr(module, "track_running_stats") or isinstance(module, nn.RNNBase)
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0
        if isinstance(module, nn.RMSNorm) and module.eps is None:  # it would change with the dtype
            module.eps = torch.finfo(torch.float32).eps


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, value)


class _Float64(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs["dtype"] = torch.float64
        try:
            return func(*args, **kwargs)
        except RuntimeError:  # it has no float64 form
            if func._schema.is_mutable:
                raise
            return _cast(func(*_cast(args, torch.float32), **_cast(kwargs, torch.float32)), torch.float64)


@contextmanager
def in_float64() -> Iterator[None]:
    """Even where the model asks for another floating type."""
    with float64_by_default(), _Float64():
        yield


class Choices(TorchFunctionMode):
    """Records each `topk`, or repeats the recorded ones where they differ from its own only in near ties.

    Otherwise rounding alone would send a token to another expert.
    """

    def __init__(self, earlier: "Choices | None" = None, tie: float = 0) -> None:
        super().__init__()
        self.made: list[Tensor] = []
        self._earlier, self._tie = iter(earlier.made if earlier else []), tie

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (torch.topk, Tensor.topk) and args:
            self.made.append(result.indices.cpu())
            if (indices := next(self._earlier, None)) is not None and indices.shape == result.indices.shape:
                dim = args[2] if len(args) > 2 else kwargs.get("dim", -1)
                values = args[0].gather(dim, indices)
                gap = (values.sort(dim).values - result.values.sort(dim).values).nan_to_num().abs().max()
                if gap <= self._tie * result.values.nan_to_num(0, 0, 0).abs().max():
                    return torch.return_types.topk((values, indices))
        return result
