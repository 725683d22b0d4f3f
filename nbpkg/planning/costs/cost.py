"""The memory, time and parameters of consecutive modules, for one micro-batch on one rank, and how they add up."""

from functools import reduce
from typing import NamedTuple


class Params(NamedTuple):
    """Parameter counts. Trainable experts are counted apart, since they have their own data-parallel group."""

    total: int = 0
    trainable_dense: int = 0
    trainable_expert: int = 0

    @property
    def trainable(self) -> int:
        return self.trainable_dense + self.trainable_expert

    def plus(self, other: "Params") -> "Params":
        return Params(
            self.total + other.total,
            self.trainable_dense + other.trainable_dense,
            self.trainable_expert + other.trainable_expert,
        )

    def times(self, count: int) -> "Params":
        return Params(count * self.total, count * self.trainable_dense, count * self.trainable_expert)


class PassCost(NamedTuple):
    """A forward or a backward pass. `net` and `peak` are bytes, relative to those allocated at its start."""

    net: int = 0
    peak: int = 0
    ms: float = 0.0

    def then(self, later: tuple[int, int, float]) -> "PassCost":
        (net, peak, ms), (more, later_peak, later_ms) = self, later
        return tuple.__new__(PassCost, (net + more, max(peak, net + later_peak), ms + later_ms))  # fast

    def times(self, count: int) -> "PassCost":
        return PassCost(count * self.net, self.peak + max(0, (count - 1) * self.net), count * self.ms)


def allocate(size: int) -> PassCost:
    """Returns the cost of allocating `size` bytes or, if that is negative, of freeing them."""
    return PassCost(size, max(size, 0))


class Cost(NamedTuple):
    """The cost of a block, a layer or a model chunk. Its methods return a new one."""

    forward: PassCost = PassCost()
    backward: PassCost = PassCost()
    params: Params = Params()
    measured: bool = True  # whether all of its times come from a profile

    def then(self, later: "Cost") -> "Cost":
        forward, backward = self.forward.then(later.forward), later.backward.then(self.backward)
        return Cost(forward, backward, self.params.plus(later.params), self.measured and later.measured)

    def times(self, count: int) -> "Cost":
        """Repeats it `count` times, which must be at least once."""
        forward, backward, params, measured = self
        return Cost(forward.times(count), backward.times(count), params.times(count), measured)

    def with_saved(self, size: int) -> "Cost":
        """Saves `size` more bytes for backward."""
        forward, backward = self.forward.then(allocate(size)), self.backward.then(allocate(-size))
        return self._replace(forward=forward, backward=backward)

    def without_saved(self, size: int, restore_ms: float = 0) -> "Cost":
        """Frees `size` saved bytes after forward, and recomputes or reloads them in `restore_ms` before backward."""
        forward, backward = self.forward.then(allocate(-size)), allocate(size).then(self.backward)
        return self._replace(forward=forward, backward=backward).with_time(0, restore_ms)

    def with_workspace(self, forward: int, backward: int) -> "Cost":
        """Adds temporary bytes to the peak of each pass."""
        return self._replace(
            forward=self.forward._replace(peak=self.forward.peak + forward),
            backward=self.backward._replace(peak=self.backward.peak + backward),
        )

    def with_time(self, forward_ms: float, backward_ms: float, measured: bool = False) -> "Cost":
        """Adds time to each pass."""
        if not forward_ms and not backward_ms:
            return self
        forward, backward = self.forward.then((0, 0, forward_ms)), self.backward.then((0, 0, backward_ms))
        return Cost(forward, backward, self.params, self.measured and measured)

    def checkpointed(self, input_bytes: int) -> "Cost":
        """Applies activation checkpointing: only the input is saved, and forward runs again in backward."""
        no_grad_peak = max(self.forward.peak - self.forward.net, 0) + 2 * input_bytes
        # The recomputed output and the incoming gradient stay allocated until backward ends.
        recomputed = self.forward.then(allocate(input_bytes))
        backward = recomputed.then(self.backward).then(allocate(-2 * input_bytes))
        return self._replace(forward=PassCost(input_bytes, no_grad_peak, self.forward.ms), backward=backward)


def sequential(costs: list[Cost]) -> Cost:
    """Returns the cost of modules that run one after another."""
    return reduce(Cost.then, costs) if costs else Cost()
