"""Counts the FLOPs of a step, and names the operators that it cannot count."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from nbpkg.profiling import formulas, npu_formulas
from nbpkg.profiling.formulas import OpCall, Work, require
from nbpkg.profiling.opaque_kernels import OpaqueKernelDetector, wrap_calls, wrap_extensions
from nbpkg.runtime import private
from nbpkg.runtime.dispatch import OperatorMode, arguments_by_name, is_higher_order, qualified_name
from nbpkg.runtime.meters import Meter

FORMULAS = formulas.FORMULAS | npu_formulas.FORMULAS
_COLLECTIVES = {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"}
_FREE_NAMESPACES = _COLLECTIVES | {"_dtensor", "device_mesh", "fsdp", "prim", "profiler"}
_NO_BACKWARD = -1  # autograd's graph task id outside backward


class FlopCounter(Meter, OperatorMode):
    """The FLOPs of matmuls, convolutions and attention on this rank, by label.

    `recomputed` is the part of `flops` that repeats forward work during backward. `uncounted` names whatever may
    have done such work and is missing from `flops`. `dtypes` are those of the counted operands.
    """

    def __init__(self, model: nn.Module) -> None:
        OperatorMode.__init__(self)
        self.flops: Counter[Hashable] = Counter()
        self.recomputed: Counter[Hashable] = Counter()
        self.uncounted: dict[Hashable, set[str]] = defaultdict(set)
        self.dtypes: dict[Hashable, set[torch.dtype]] = defaultdict(set)
        self._opaque = OpaqueKernelDetector(model, self._flag)
        self._model_is_fake = _is_fake(list(model.parameters()))
        self._counted_calls: Counter[int] = Counter()  # by thread
        self._grad_modes: dict[object, int] = {}  # each open `enable_grad`, and the graph task that opened it

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            torch.compiler.set_stance("force_eager"),  # compiled code hides its operators, or refuses to run
            wrap_calls(torch.enable_grad, "__enter__", self._enter_grad_mode),
            wrap_calls(torch.enable_grad, "__exit__", self._exit_grad_mode),
            wrap_extensions(self._run_extension),
            self._opaque.detecting(),
            self,
        ):
            yield

    def _enter_grad_mode(self, original: Callable[..., Any], mode: object) -> Any:
        """Every kind of checkpoint recomputes under `enable_grad`, even if the code inside disables it again.

        The backward of the recomputed part is either another graph task, or runs after that scope has ended.
        """
        self._grad_modes[mode] = private.backward_task()
        return original(mode)

    def _exit_grad_mode(self, original: Callable[..., Any], mode: object, *args: Any) -> Any:
        self._grad_modes.pop(mode, None)
        return original(mode, *args)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_higher_order(func):
            return self._run_extension(f"higher_order::{func.name()}", func, *args, **kwargs)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a subclass such as DTensor goes first, and its local operators come here
        if _should_decompose(func):
            with self:
                return private.call_kernel(func, "CompositeImplicitAutograd", args, kwargs)
        before = self._counted_calls[get_ident()]
        result = func(*args, **kwargs)
        self._opaque.note_operator(func, args, kwargs, result)
        # DTensor propagates shapes by running an operator on fake tensors.
        if _needs_formula(func) and (self._model_is_fake or not _is_fake(result)):
            self._count(qualified_name(func), partial(_work_of, func, args, kwargs, result), before)
        return result

    def _run_extension(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a function of a C++ extension, or a higher-order operator. Neither has a schema."""
        before = self._counted_calls[get_ident()]
        result = original(*args, **kwargs)
        self._opaque.note_extension(args, result)
        if formula := npu_formulas.EXTENSION_FORMULAS.get(name.partition("::")[2]):
            self._count(name, partial(formula, *args, **kwargs), before)
        elif may_do_matmuls(name):
            self._flag(name)
        return result

    def _count(self, name: str, formula: Callable[[], Work], calls_before: int) -> None:
        if self.label is None:
            return
        try:
            work = formula()
        except Exception:  # there is no formula, or it fails on arguments that it does not know
            self._flag(name)
            return
        if self._counted_calls[get_ident()] > calls_before:  # it delegated to operators that were counted
            return
        self._counted_calls[get_ident()] += 1
        task = private.backward_task()
        is_recompute = task != _NO_BACKWARD and task in self._grad_modes.values()
        if recomputed := work.flops if is_recompute else work.recomputed:
            self.recomputed[self.label] += recomputed
        if work.flops:
            self.flops[self.label] += work.flops
            self.dtypes[self.label].add(work.dtype)

    def _flag(self, name: str) -> None:
        if self.label is not None:
            self.uncounted[self.label].add(name)


def may_do_matmuls(name: str) -> bool:
    """Returns whether the operator of this name, such as `aten::linalg_qr`, may do work that counts as FLOPs."""
    namespace, _, operator = name.partition("::")
    if namespace in ("aten", "prims"):
        return bool(formulas.MAY_MULTIPLY.search(operator)) and not formulas.FALSE_MATCHES.search(operator)
    if namespace in ("npu", "mindspeed"):
        return not npu_formulas.FREE_OF_MATMULS.fullmatch(operator)
    return namespace not in _FREE_NAMESPACES


def _is_fake(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_fake, value))
    return isinstance(value, private.FakeTensor) or (isinstance(value, Tensor) and value.is_meta)


@cache
def _needs_formula(operator: Any) -> bool:
    return qualified_name(operator) in FORMULAS or may_do_matmuls(qualified_name(operator))


@cache
def _should_decompose(operator: Any) -> bool:
    """In inference mode, composites such as `einsum` arrive whole. The operators inside them have formulas."""
    if operator.namespace != "aten" or qualified_name(operator) in FORMULAS or not _needs_formula(operator):
        return False
    has_kernel = partial(private.has_kernel, operator.name())
    has_device_kernel = any(map(has_kernel, ("CPU", "CUDA", "PrivateUse1")))
    return has_kernel("CompositeImplicitAutograd") and not has_device_kernel


def _work_of(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Work:
    name, tensors = qualified_name(operator), [each for each in args if isinstance(each, Tensor)]
    require(all(each.layout == torch.strided and not each.is_nested for each in tensors), "dense tensors")
    is_backward = "_backward" in name or "_grad" in name
    call = OpCall(**arguments_by_name(operator, args, kwargs), result=result, is_backward=is_backward)
    work = FORMULAS[name](call)
    require(not work.dtype.is_complex and "float4" not in str(work.dtype), "one real number in each element")
    return work


def flops_of(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Returns the FLOPs of one call of an operator, or 0 if it has no formula. Only `FlopCounter` reports those."""
    return _work_of(operator, args, kwargs, result).flops if qualified_name(operator) in FORMULAS else 0
