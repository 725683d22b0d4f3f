"""Pairing each autograd node with the call that made it, so that a backward can be judged with its own forward."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import torch

from nbpkg.kernels.checking.operations import tensors_in
from nbpkg.model_check.sweep.call import Call, Identity
from nbpkg.runtime import private

_FORWARD, _BACKWARD = "nbpkg forward", "nbpkg backward"  # keys of a node's metadata


@dataclass
class Forward:
    """One call, as far as its backward needs to know it."""

    call: Call
    identity: Identity
    wanted: tuple[int, ...]  # its tensors that get a gradient
    has_own_backward: bool = True  # one that is not torch's, or a reference for it
    made_the_node: bool = True  # False if it may be just one step of a Function that cannot be seen

    @property
    def is_judged_whole(self) -> bool:
        return self.has_own_backward or self.call.keeps_outputs


class Backwards:
    """Adds to `calls` each backward that has to be judged with its forward, as its node starts to run."""

    def __init__(self, calls: dict[Identity, Call]) -> None:
        self._calls = calls
        # The latest operator calls, each with its result and whether gradients were on.
        self._unlinked: deque[tuple[Forward, Any, bool]] = deque(maxlen=4)

    def note_operator(self, forward: Forward, result: Any, written: list[torch.Tensor]) -> None:
        if written:  # reading a view's `grad_fn` would hang while autograd is rebuilding it
            result = [each if each._base is None else each._base for each in written]
        if forward.wanted:
            self._unlinked.append((forward, result, torch.is_grad_enabled()))

    def note_function(self, forward: Forward, result: Any) -> None:
        for node in _nodes_of(result) if torch.is_grad_enabled() and forward.wanted else ():
            self._link(node, forward)

    def link_operators(self) -> None:
        """Autograd attaches its node to a result only after the operator has returned, so this comes a call late."""
        for forward, result, had_gradients in self._unlinked:
            for node in _nodes_of(result):
                # Inside a Function gradients are off. That of `register_autograd` holds just its operator.
                made_the_node = had_gradients or node.name().startswith("GeneratedBackward")
                if _FORWARD not in node.metadata and (made_the_node or forward.has_own_backward):
                    self._link(node, replace(forward, made_the_node=made_the_node))
        if torch.is_grad_enabled():  # or a Function may yet attach its node
            self._unlinked.clear()

    def covering(self, operator: Any) -> Call | None:
        """Returns the backward that judges an operator of the running node, unless that can be judged alone."""
        forward = _running().get(_FORWARD)
        if not forward or not forward.made_the_node:
            return None
        may_read_what_was_kept = operator.namespace != "aten" or "backward" in str(operator)
        has_cpu_kernel = private.has_any_kernel(operator.name(), "CPU")
        is_covered = (may_read_what_was_kept and forward.is_judged_whole) or not has_cpu_kernel
        return self._count_running_node() if is_covered else None

    def _link(self, node: Any, forward: Forward) -> None:
        def before_backward(_: Any) -> None:
            if _running()[_FORWARD].is_judged_whole:
                self._count_running_node()

        node.metadata[_FORWARD] = forward
        node.register_prehook(before_backward)

    def _count_running_node(self) -> Call:
        """Returns the call that stands for its backward as a whole. Each node counts once."""
        metadata = _running()
        if _BACKWARD not in metadata:
            forward = metadata[_FORWARD]
            operator, shapes, arguments, _ = forward.identity
            arguments += f"; gradients of tensors {list(forward.wanted)}"
            first = replace(
                forward.call, direction="backward", differentiated=forward.wanted, inner={}, count=0
            )
            metadata[_BACKWARD] = self._calls.setdefault((operator, shapes, arguments, "backward"), first)
            metadata[_BACKWARD].count += 1
        return metadata[_BACKWARD]


def _running() -> dict[str, Any]:
    """Returns the metadata of the node that is running, if one is."""
    return getattr(private.current_node(), "metadata", {})


def _nodes_of(result: Any) -> list[Any]:
    return [each.grad_fn for each in tensors_in(result) if each.grad_fn is not None]
