"""How far from the float64 reference a correct kernel may be: a running error analysis of the reference.

Each operation that the reference performs passes on the error of its operands, and adds what rounding can
add in the dtype under test. docs/kernels.md states the rules.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from nbpkg.errors import Error
from nbpkg.runtime.private import TorchDispatchMode, decomposition_table, tree_leaves, tree_map

Tensor = torch.Tensor


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FRESH = _names(
    "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full new_empty_strided"
)
_MOVES = _names("""
    clone copy _to_copy cat stack repeat flip roll gather index _unsafe_index index_select embedding take
    scatter index_copy index_fill masked_fill masked_select masked_scatter fill zero where tril triu sort topk
    constant_pad_nd slice_scatter select_scatter slice_backward select_backward lift_fresh_copy max min amax
    amin max_pool2d_with_indices neg abs sign sgn relu threshold_backward maximum minimum clamp clamp_min
    clamp_max floor ceil round trunc nan_to_num""")
_SUMS = _names("""
    sum mean cumsum scatter_add scatter_reduce index_add index_put _index_put_impl embedding_dense_backward
    max_pool2d_with_indices_backward""")
_PRODUCT_SUMS = _names("mm bmm addmm baddbmm mv dot convolution convolution_backward")
_TESTS = _names("eq ne lt le gt ge isnan isinf argmax argmin any all nonzero")
_BASIC = _names("add sub rsub mul")
_FUNCTIONS = _names("div reciprocal sqrt rsqrt pow exp exp2 expm1 log log2 log1p sin cos tanh sigmoid erf")


@dataclass(frozen=True)
class Arithmetic:
    """Unit roundoffs: `stored` for a result in the dtype under test, `summed` for the accumulator."""

    dtype: torch.dtype
    accumulator: torch.dtype

    @property
    def stored(self) -> float:
        return torch.finfo(self.dtype).eps / 2 * self._sides

    @property
    def summed(self) -> float:
        return torch.finfo(self.accumulator).eps / 2 * self._sides

    @property
    def _sides(self) -> int:
        return 2 if self.dtype == torch.float64 else 1  # the reference then rounds as much as the kernel

    def of_sum(self, magnitude: Tensor, additions: Tensor) -> Tensor:
        """Returns the bound for any order of summation (Jeannerod and Rump, 2013), or inf on overflow."""
        error = magnitude * (additions.clamp(min=0) * self.summed)
        return error.masked_fill_(magnitude + error > torch.finfo(self.accumulator).max, torch.inf)

    def of_storing(self, value: Tensor) -> Tensor:
        info = torch.finfo(self.dtype)
        error = value.abs() * self.stored + info.smallest_normal * info.eps
        return error.masked_fill_(value.abs() > info.max, torch.inf)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class ErrorTracker(TorchDispatchMode):
    """While it is active, everything is float64, and `error_of` bounds any tensor that has been computed."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._arithmetic = arithmetic
        self._shadows = WeakIdKeyDictionary()  # one for each storage, so that views need no rule
        self._decomposing: list[Any] = []
        # An error near float64's own would vanish when added to its value, so it is magnified meanwhile.
        self._lift = max(1.0, 2**-30 / arithmetic.summed)

    def error_of(self, tensor: Tensor) -> Tensor | None:
        """Returns the bound on each element's error, or None for a tensor that is exact."""
        shadow = self._shadows.get(tensor.untyped_storage())
        if shadow is None:
            return None
        return shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _record(self, tensor: Tensor, error: Tensor | None) -> None:
        storage = tensor.untyped_storage()
        if error is not None and storage not in self._shadows:
            self._shadows[storage] = tensor.new_zeros(storage.nbytes() // tensor.element_size())
        shadow = self.error_of(tensor)
        if shadow is None:
            return
        if error is None:
            shadow.zero_()
        else:
            shadow.copy_(error.nan_to_num(0, torch.inf))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs["dtype"] = torch.float64
        full_name = func._overloadpacket.__name__
        name, operands = full_name.rstrip("_"), [x for x in tree_leaves((args, kwargs)) if _is_float(x)]
        in_place = full_name != name
        aliases = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        if func.namespace == "prims":
            return self._decomposed(_variance if name == "var" else func.impl_aten, func, args, kwargs)
        if aliases or name in _FRESH or not operands:
            return func(*args, **kwargs)
        known = any(name in names for names in (_MOVES, _SUMS, _PRODUCT_SUMS, _BASIC, _FUNCTIONS))
        gives_floats = name not in _TESTS and any("Tensor" in str(each.type) for each in func._schema.returns)
        if not known and gives_floats and func in decomposition_table and func not in self._decomposing:
            return self._decomposed(decomposition_table[func], func, args, kwargs)

        def run(change: Callable[[Tensor], Tensor]) -> list[Tensor]:
            """Returns the operation's floating results on changed operands, and leaves the real ones alone."""
            changed, more = tree_map(lambda x: change(x) if _is_float(x) else x, (args, kwargs))
            first = [changed[0].clone()] if in_place else changed[:1]
            return list(filter(_is_float, tree_leaves(func(*first, *changed[1:], **more))))

        result = None if in_place else func(*args, **kwargs)
        values = run(lambda x: x) if result is None else list(filter(_is_float, tree_leaves(result)))
        if values and not (known or torch.Tag.pointwise in func.tags):
            raise Error(f"No error bound is known for {func}. Write the reference with simpler operations.")
        errors = self._errors(_kind(name, args, kwargs), run, operands, values) if values else []
        result = func(*args, **kwargs) if result is None else result
        for output, error in zip(filter(_is_float, tree_leaves(result)), errors, strict=True):
            self._record(output, error)
        return result

    def _decomposed(self, recipe: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
        self._decomposing.append(func)
        try:
            with self:
                return recipe(*args, **kwargs)
        finally:
            self._decomposing.pop()

    def _errors(
        self, name: str, run: Callable[..., list[Tensor]], operands: list[Tensor], values: list[Tensor]
    ) -> Any:
        rounding, lift = self._arithmetic, self._lift
        inexact = {id(x): (x, error) for x in operands if (error := self.error_of(x)) is not None}
        if name in _SUMS or name in _PRODUCT_SUMS:
            plain = run(torch.abs)
            worst = run(lambda x: x.abs() + inexact[id(x)][1] * lift if id(x) in inexact else x.abs())
            counts = run(lambda x: ((x != 0) | (inexact[id(x)][1] > 0 if id(x) in inexact else False)).to(x))
            errors: list[Any] = []
            for value, size, larger, count in zip(values, plain, worst, counts, strict=True):
                if name == "mean":
                    count = count * (operands[0].numel() / max(value.numel(), 1)) + 2
                # A product rounds once more than a plain addend.
                additions = count - 1 if name in _SUMS else count
                own = rounding.of_sum(size, additions) + rounding.of_storing(value).where(additions > 0, 0)
                errors.append((larger - size) / lift + own)
            return errors
        errors = [None] * len(values)
        for operand, error in inexact.values():
            up, down = (
                run(lambda x, at=operand, by=sign * lift * error: x + by if x is at else x)
                for sign in (1, -1)
            )
            for index, value in enumerate(values):
                moved = torch.fmax((up[index] - value).abs(), (down[index] - value).abs()) / lift
                errors[index] = moved if errors[index] is None else errors[index] + moved
        if name in _MOVES:
            return errors
        # Device libraries promise their elementary functions to two units in the last place of float32.
        inner = (1 if name in _BASIC else 4) * min(rounding.summed, 2**-24)
        # These two are often computed as 1 minus something, and so err by a share of 1 on top.
        near_one = 2 * inner if name in ("erf", "tanh") else 0.0
        own_errors = [rounding.of_storing(value) + inner * value.abs() + near_one for value in values]
        return [own if error is None else own + error for own, error in zip(own_errors, errors, strict=True)]


def _kind(name: str, args: Any, kwargs: dict[str, Any]) -> str:
    """Returns the name whose rule applies: some operations sum or merely move, depending on an argument."""
    if name == "scatter_reduce":
        if args[4] not in ("sum", "amax", "amin"):
            raise Error(f"No error bound is known for scatter_reduce with {args[4]!r}. Sum, and then divide.")
        return name if args[4] == "sum" else "scatter"
    return "scatter_add" if name == "scatter" and "reduce" in kwargs else name


def _variance(x: Tensor, dims: list[int], correction: float = 1, **_: Any) -> Tensor:
    squares = (x - x.mean(dims, keepdim=True)).square().sum(dims)
    return squares / (x.numel() / squares.numel() - correction)
