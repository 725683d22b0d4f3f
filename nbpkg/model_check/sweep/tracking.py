"""Tracks the context of each operator call: its module, which outputs the model uses, and its backward."""

import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nbpkg.kernels.inputs import copy_with_strides
from nbpkg.model_check.sweep.call import UPDATE, OperatorCall, Signature, StepResult
from nbpkg.runtime import private
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.dispatch import map_arguments, tensors_in
from nbpkg.runtime.float64 import is_inexact

_LOSS, _ROOT, _OPTIMIZER = "(loss)", "(model)", "(optimizer)"
_EXPORTS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)  # reads that are not operators
_FORWARD, _BACKWARD = "nbpkg forward", "nbpkg backward"  # keys in an autograd node's metadata


def storages_in(values: Any) -> list[torch.UntypedStorage]:
    with private.without_function_modes():
        return [each.untyped_storage() for each in tensors_in(values) if private.has_storage(each)]


def cpu_copies(values: Any) -> Any:
    """Returns an operator's arguments or results with each tensor copied to the CPU, with its strides."""
    with private.without_function_modes(), private.without_modes(), torch.no_grad():
        return map_arguments(Tensor, lambda each: copy_with_strides(each.detach().to(CPU), each, CPU), values)


class ModuleTracker:
    """Says which module is running. In backward, that is the one whose forward created the current node."""

    def __init__(self) -> None:
        self.is_updating = False
        self._stack: list[str] = []
        # For each change of module in forward, the number of autograd's next node, and the new module.
        self._first_nodes, self._owners = [0], [_LOSS]

    @contextmanager
    def inside(self, path: str) -> Iterator[None]:
        self._stack.append(path or _ROOT)
        self._note_change()
        try:
            yield
        finally:
            self._stack.pop()
            self._note_change()

    def _note_change(self) -> None:
        if private.current_node() is None:
            self._first_nodes.append(private.next_node_number())
            self._owners.append(self._stack[-1] if self._stack else _LOSS)

    def current(self) -> tuple[str, str]:
        """Returns the module and the direction. What a checkpoint recomputes in backward counts as forward."""
        node = private.current_node()
        if self.is_updating:
            return _OPTIMIZER, UPDATE
        if self._stack or node is None:
            return self._stack[-1] if self._stack else _LOSS, "forward"
        if type(node).__name__ == "AccumulateGrad":
            return _ROOT, "backward"
        return self._owners[bisect_right(self._first_nodes, private.node_number(node)) - 1], "backward"


class OutputTracker(TorchFunctionMode):
    """Adds to a call's `used` each output that is read outside backward.

    The other outputs are only saved for backward, in a format that depends on the device.

    Attributes:
        running: The torch function that the model has called, with its arguments.
        exported: The float tensors that were handed to NumPy or the like, with their versions and values then.
    """

    def __init__(self) -> None:
        super().__init__()
        self.running: tuple[Callable[..., Any], Any, Any] | None = None
        self.exported: list[tuple[Tensor, int, Tensor]] = []
        self._origins = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[OperatorCall, int]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORTS or func is Tensor.data_ptr:
            self.note_read(args)
            if func in _EXPORTS and args[0].is_floating_point() and args[0].numel() > 1:
                with private.without_modes():
                    self.exported.append((args[0], args[0]._version, args[0].detach().clone()))
        self.running = func, args, kwargs or {}
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.running = None

    def changed_outside(self) -> bool:
        """Returns whether something other than an operator has written to an exported tensor."""
        return any(
            tensor._version == version and not torch.equal(tensor.nan_to_num(), before.nan_to_num())
            for tensor, version, before in self.exported
        )

    def note_outputs(self, call: OperatorCall, outputs: list[Any], arguments: Any) -> None:
        if len(outputs) > len(call.used):
            # A read of memory that an argument or the first output shares says nothing of this output.
            shared = storages_in([arguments, outputs[0]])
            for number, output in enumerate(outputs):
                for storage in storages_in(output):
                    if storage not in shared:
                        self._origins[storage] = call, number

    def note_copy(self, source: Tensor, copy: Tensor) -> None:
        """A copy does not count as a use, since offloading copies all that is saved for backward."""
        for old, new in zip(storages_in(source), storages_in(copy), strict=False):
            if old in self._origins:
                self._origins[new] = self._origins[old]

    def note_read(self, values: Any) -> None:
        if self._origins and private.current_node() is None:
            for storage in storages_in(values):
                if storage in self._origins:
                    call, number = self._origins[storage]
                    call.used.add(number)


@dataclass
class ForwardCall:
    """What a backward needs to know of the call that it differentiates."""

    call: OperatorCall  # the one that stands for its signature
    own: OperatorCall | None  # with this call's module and arguments, for as long as they are needed
    signature: Signature
    requiring_grad: tuple[int, ...]  # indices among its tensors
    has_own_backward: bool = True  # one that is not torch's, or a reference for it
    made_the_node: bool = True  # False if it may be just one step inside a Function that cannot be seen

    @property
    def is_judged_with_backward(self) -> bool:
        return self.has_own_backward or self.call.saves_outputs


class BackwardTracker:
    """Pairs each autograd node with the call that created it.

    If a backward has to be judged together with its forward, it is added to `calls` when its node starts, and
    its gradients go to `check` when the node ends.
    """

    def __init__(self, calls: dict[Signature, OperatorCall], check: Callable[..., None]) -> None:
        self._calls, self._check = calls, check
        # The latest operator calls, each with its result and whether grad mode was on.
        self._unlinked: deque[tuple[ForwardCall, Any, bool]] = deque(maxlen=4)

    def note_operator(self, forward: ForwardCall, result: Any, written: list[Tensor]) -> None:
        if written:  # reading a view's `grad_fn` would hang while autograd is rebuilding it
            result = [each if each._base is None else each._base for each in written]
        if forward.requiring_grad:
            self._unlinked.append((forward, result, torch.is_grad_enabled()))

    def note_function(self, forward: ForwardCall, result: Any) -> None:
        for node in _nodes_of(result) if torch.is_grad_enabled() and forward.requiring_grad else ():
            self._link(node, forward)

    def link_operators(self) -> None:
        """Autograd attaches a node only after the operator has returned, so call this before the next one."""
        for forward, result, had_grad_mode in self._unlinked:
            for node in _nodes_of(result):
                # Inside a Function, grad mode is off. That of `register_autograd` holds only its operator.
                made_the_node = had_grad_mode or node.name().startswith("GeneratedBackward")
                if _FORWARD not in node.metadata and (made_the_node or forward.has_own_backward):
                    self._link(node, replace(forward, made_the_node=made_the_node))
        if torch.is_grad_enabled():  # otherwise a Function may yet attach its node
            self._unlinked.clear()

    def covering(self, operator: Any) -> OperatorCall | None:
        """Returns the backward that an operator of the current node is judged in, or None if it is judged alone."""
        forward = _current_metadata().get(_FORWARD)
        if not forward or not forward.made_the_node:
            return None
        may_read_saved_outputs = operator.namespace != "aten" or "backward" in str(operator)
        has_cpu_kernel = private.has_any_kernel(operator.name(), "CPU")
        is_covered = (may_read_saved_outputs and forward.is_judged_with_backward) or not has_cpu_kernel
        return self._count_current_node() if is_covered else None

    def _link(self, node: Any, forward: ForwardCall) -> None:
        incoming: list[Any] = []

        def before_backward(gradients: Any) -> None:
            if _current_metadata()[_FORWARD].is_judged_with_backward:
                self._count_current_node()
                incoming[:] = cpu_copies(gradients) if forward.own else []  # a kernel may overwrite them

        def after_backward(gradients: Any, _: Any) -> None:
            metadata, edges = _current_metadata(), private.current_node().next_functions
            if metadata[_FORWARD] is forward and forward.own and forward.made_the_node and incoming:
                first = metadata[_BACKWARD]
                wanted = [each for each, (earlier, _) in zip(gradients, edges, strict=True) if earlier]
                used = first.used | {number for number, each in enumerate(incoming) if each is not None}
                own = replace(forward.own, used=used, differentiated=first.differentiated, inner=first.inner)
                self._check(first, own, lambda: StepResult(cpu_copies(wanted), [], _given(own, incoming)))
            forward.own = None
            incoming.clear()

        node.metadata[_FORWARD] = forward
        node.register_prehook(before_backward)
        node.register_hook(after_backward)

    def _count_current_node(self) -> OperatorCall:
        """Returns the call that stands for the node's whole backward. Each node counts once."""
        metadata = _current_metadata()
        if _BACKWARD not in metadata:
            forward = metadata[_FORWARD]
            arguments = f"{forward.signature.arguments}; gradients of tensors {list(forward.requiring_grad)}"
            signature = forward.signature._replace(arguments=arguments, direction="backward")
            first = replace(
                forward.call, direction="backward", differentiated=forward.requiring_grad, inner={}, count=0
            )
            first.failure = None
            metadata[_BACKWARD] = self._calls.setdefault(signature, first)
            metadata[_BACKWARD].count += 1
        return metadata[_BACKWARD]


def _given(call: OperatorCall, incoming: list[Tensor | None]) -> list[Tensor]:
    """Returns the gradient of each of a call's judged outputs, given those that its node received."""
    received = dict(enumerate(incoming))
    return [
        torch.zeros(output.shape, dtype=output.dtype) if (given := received.get(number)) is None else given
        for number, output in call.judged_outputs.items()
        if is_inexact(output)
    ]


def _current_metadata() -> dict[str, Any]:
    return getattr(private.current_node(), "metadata", {})


def _nodes_of(result: Any) -> list[Any]:
    return [each.grad_fn for each in tensors_in(result) if each.grad_fn is not None]
