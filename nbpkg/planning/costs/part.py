"""What a stretch of the model costs one card for one micro-batch, and how stretches add up."""

from functools import reduce
from typing import NamedTuple


class Params(NamedTuple):
    """Counts of parameters. Experts' are apart, since other cards hold their copies."""

    dense: int = 0
    expert: int = 0

    @property
    def total(self) -> int:
        return self.dense + self.expert

    def plus(self, other: "Params") -> "Params":
        return Params(self.dense + other.dense, self.expert + other.expert)

    def times(self, count: int) -> "Params":
        return Params(count * self.dense, count * self.expert)


class Effort(NamedTuple):
    """One direction of a stretch. Bytes are counted from its start."""

    net: int = 0
    peak: int = 0
    ms: float = 0.0

    def then(self, later: "Effort") -> "Effort":
        return Effort(self.net + later.net, max(self.peak, self.net + later.peak), self.ms + later.ms)

    def times(self, count: int) -> "Effort":
        return Effort(count * self.net, self.peak + max(0, (count - 1) * self.net), count * self.ms)


def holding(size: int) -> Effort:
    """Returns the effort of taking `size` more bytes or, if it is negative, of letting them go."""
    return Effort(size, max(size, 0))


class Part(NamedTuple):
    """A stretch of the model: half a layer, a layer or a chunk of a pipeline."""

    forward: Effort = Effort()
    backward: Effort = Effort()
    weights: Params = Params()
    trained: Params = Params()
    measured: bool = True  # whether all of its times are

    def then(self, later: "Part") -> "Part":
        return Part(
            self.forward.then(later.forward),
            later.backward.then(self.backward),
            self.weights.plus(later.weights),
            self.trained.plus(later.trained),
            self.measured and later.measured,
        )

    def times(self, count: int) -> "Part":
        """Returns `count` such stretches in a row, which must be one or more."""
        return Part(
            self.forward.times(count),
            self.backward.times(count),
            self.weights.times(count),
            self.trained.times(count),
            self.measured,
        )

    def keeping(self, size: int) -> "Part":
        """Returns this stretch with `size` more bytes held from its forward to its backward."""
        return self._replace(
            forward=self.forward.then(holding(size)), backward=self.backward.then(holding(-size))
        )

    def dropping(self, size: int, ms: float = 0) -> "Part":
        """Returns this stretch with `size` bytes let go after forward, and got back in `ms` before backward."""
        return self._replace(
            forward=self.forward.then(holding(-size)), backward=holding(size).then(self.backward)
        ).slower(0, ms)

    def with_scratch(self, forward: int, backward: int) -> "Part":
        """Returns this stretch with so many more bytes at the fullest moment of each pass."""
        return self._replace(
            forward=self.forward._replace(peak=self.forward.peak + forward),
            backward=self.backward._replace(peak=self.backward.peak + backward),
        )

    def slower(self, forward_ms: float, backward_ms: float, measured: bool = False) -> "Part":
        """Returns this stretch with more time in each pass."""
        if not forward_ms and not backward_ms:
            return self
        forward, backward = (
            self.forward.then(Effort(ms=forward_ms)),
            self.backward.then(Effort(ms=backward_ms)),
        )
        return Part(forward, backward, self.weights, self.trained, self.measured and measured)

    def checkpointed(self, hidden: int) -> "Part":
        """Returns this stretch when it keeps only its input, of `hidden` bytes, and runs again in backward."""
        without_saving = max(self.forward.peak - self.forward.net, 0) + 2 * hidden
        return self._replace(
            forward=Effort(hidden, without_saving, self.forward.ms),
            # Its output is made a second time, and that and the incoming gradient last until it is through.
            backward=self.forward.then(holding(hidden)).then(self.backward).then(holding(-2 * hidden)),
        )


def in_turn(parts: list[Part]) -> Part:
    return reduce(Part.then, parts) if parts else Part()
