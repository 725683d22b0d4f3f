"""Which module an operator call belongs to, in forward and in backward."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager

from nbpkg.runtime import private

_OUTSIDE, _ROOT = "(loss)", "(model)"


class ModuleTracker:
    """In backward, a call belongs to the module that was running when its autograd node was numbered."""

    def __init__(self) -> None:
        self._running: list[str] = []  # the modules whose forward is
        self._first_nodes = [0]  # the number of autograd's next node, each time that changed
        self._owners = [_OUTSIDE]

    @contextmanager
    def inside(self, path: str) -> Iterator[None]:
        self._running.append(path or _ROOT)
        self._note_owner()
        try:
            yield
        finally:
            self._running.pop()
            self._note_owner()

    def _note_owner(self) -> None:
        if private.current_node() is None:
            self._first_nodes.append(private.next_node_number())
            self._owners.append(self._running[-1] if self._running else _OUTSIDE)

    def current(self) -> tuple[str, str]:
        """Returns the module that is at work, and the direction. A checkpoint runs a forward during backward."""
        node = private.current_node()
        if self._running or node is None:
            return self._running[-1] if self._running else _OUTSIDE, "forward"
        if type(node).__name__ == "AccumulateGrad":
            return _ROOT, "backward"
        return self._owners[bisect_right(self._first_nodes, private.node_number(node)) - 1], "backward"
