"""Estimates the host memory and the disk that a check needs, and refuses one that cannot fit."""

import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from nbpkg.errors import Error
from nbpkg.model_check.precision.hooks import LOSS, BoundaryHooks, Site
from nbpkg.model_check.precision.parts import is_in
from nbpkg.model_check.precision.replay import Replay
from nbpkg.model_check.precision.runs import CheckedStep, run_hooked
from nbpkg.model_check.precision.storage import IN_MEMORY, dropped, saved_tensors
from nbpkg.model_check.precision.upcasting import Float32Fallback
from nbpkg.results.display import size
from nbpkg.runtime import ranks
from nbpkg.runtime.devices import CPU, free_bytes, is_out_of_memory

_SMALL = 10**8  # parameters times elements of the batch, below which nothing is estimated
_LONG = 2**30  # bytes of disk or of memory, from which a check says what it needs, and shows progress
# Host memory in bytes, for each element of the largest weight and of the largest activation.
_PER_WEIGHT, _PER_ACTIVATION = 40, 100


class Sizes(BoundaryHooks):
    """What one forward pass says about the size of a step. It keeps no tensor."""

    def __init__(self, step: CheckedStep) -> None:
        super().__init__(step.model, [path for path, _ in step.model.named_modules()])
        self.tensors: Counter[str] = Counter()  # at each module's boundary
        self.saved: Counter[str] = Counter()  # the elements that each module saves for backward
        self.saved_bytes = 0  # on the CPU
        self.largest = self.held = (
            0  # the elements of one tensor, and of all that outlive forward, as a KV cache does
        )
        self._alive = WeakKeyDictionary[UntypedStorage, int]()
        self._values: dict[str, dict[object, int]] = {}  # the bytes of each distinct value and its gradient

    def on_tensor(self, site: Site, value: Tensor) -> Tensor:
        if not site.is_buffer:
            sample = value.detach().reshape(-1)[:: value.numel() // 16 + 1].tolist()
            distinct = self._values.setdefault(site.key[0], {})
            distinct[value.shape, repr(sample)] = value.nbytes * (1 + value.requires_grad)
            self.tensors[site.key[0]] += 1 + value.requires_grad
            self.largest = max(self.largest, value.numel())
        return value

    def on_call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if path == LOSS:
            self.held = sum(self._alive.values())

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        self._alive[tensor.untyped_storage()] = tensor.numel()
        self.saved[self.current_module] += tensor.numel()
        self.saved_bytes += tensor.nbytes * tensor.is_cpu
        self.largest = max(self.largest, tensor.numel())
        return dropped(tensor)

    def recorded(self, part: list[str]) -> int:
        """Returns the bytes of the values and gradients at the boundaries of a part."""
        found = [values for path, values in self._values.items() if is_in(path, part)]
        return sum({key: each for values in found for key, each in values.items()}.values())

    def disk(self, part: list[str]) -> int:
        """Returns the most that `precision` has on disk: its recording, and what one run saves for backward."""
        in_float64 = 8 * sum(each for path, each in self.saved.items() if is_in(path, part))
        return self.recorded(part) + max(in_float64, self.saved_bytes)


def measure_sizes(step: CheckedStep, part: list[str], progress: bool) -> Sizes | None:
    """Returns None for a small step. For a large one, it also turns on offloading and the progress bars."""
    elements = sum(each.numel() for each in step.batch.tensors().values())
    if not any(ranks.all_gather(elements * sum(each.numel() for each in step.model.parameters()) > _SMALL)):
        return None
    sizes = Sizes(step)
    contexts = Float32Fallback(), saved_tensors(step.model, sizes.pack)
    try:
        run_hooked(step, "", sizes, Replay({}, {}), *contexts, backward=False)
    except (
        RuntimeError
    ) as error:  # `torch.func` refuses those hooks. Any other error returns in the first real run
        if is_out_of_memory(error):
            raise
        return None
    step.is_large = 8 * sizes.saved.total() > 4 * IN_MEMORY
    if progress and sizes.disk(part) > _LONG:
        step.tensors_to_show = sum(each for path, each in sizes.tensors.items() if is_in(path, part))
    return sizes


def check_room_for_precision(step: CheckedStep, sizes: Sizes, part: list[str]) -> None:
    weight = _PER_WEIGHT * max((each.numel() for each in step.model.parameters()), default=0)
    memory, free = weight + _PER_ACTIVATION * sizes.largest + 8 * sizes.held, free_bytes(CPU)
    if memory > free:
        advice = _shorter(step, (free - weight) / (memory - weight)) if weight < free else "Use a larger host"
        raise Error(
            f"This check needs about {size(memory)} of host memory, and {size(free)} is free. {advice}."
        )
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    _check_disk(step, sizes, sizes.disk, part, free, f"{folder} has {size(free)} free", "set TMPDIR")
    _announce(step, f"{size(memory)} of host memory, and {size(sizes.disk(part))} of disk in {folder}")


def check_room_for_record(
    step: CheckedStep, sizes: Sizes, part: list[str], steps: int, path: Path, limit: float
) -> None:
    """`steps` is how many the file holds, and `limit` is its largest size."""

    def file_size(part: list[str]) -> int:
        return steps * sizes.recorded(part)

    _check_disk(
        step, sizes, file_size, part, 1.1 * limit, f"would exceed max_gib={limit / 2**30:g}", "raise that"
    )
    free = shutil.disk_usage(next(each for each in path.absolute().parents if each.exists())).free
    lack = f"{path.parent} has {size(free)} free"
    _check_disk(step, sizes, lambda part: 2 * file_size(part), part, free, lack, "write it elsewhere")
    _announce(step, f"{size(file_size(part))} of disk, and for a moment twice that")


def _check_disk(
    step: CheckedStep,
    sizes: Sizes,
    needed: Callable[[list[str]], int],
    part: list[str],
    room: float,
    lack: str,
    remedy: str,
) -> None:
    if needed(part) <= room:
        return
    advice = _shorter(step, room / needed(part))
    layers = [path for path in sizes.tensors if path.rpartition(".")[2].isdigit() and is_in(path, part)]
    outermost_first = sorted(
        layers or filter(lambda path: is_in(path, part), sizes.tensors), key=lambda x: x.count(".")
    )
    if fitting := next((path for path in outermost_first[:20] if needed([path]) <= room), None):
        advice += f', take a part such as modules="{fitting}" ({size(needed([fitting]))})'
    raise Error(f"This needs about {size(needed(part))} of disk, and {lack}. {advice}, or {remedy}.")


def _shorter(step: CheckedStep, fraction: float) -> str:
    tokens = [
        each.shape[1]
        for each in step.batch.tensors().values()
        if each.ndim == 2 and not each.is_floating_point()
    ]
    if tokens and (length := int(0.9 * fraction * max(tokens))):
        return f"Shorten the sequences from {max(tokens):,} to {length:,} tokens"
    return f"Make the batch {1.1 / fraction:,.1f} times smaller"


def _announce(step: CheckedStep, needs: str) -> None:
    if step.tensors_to_show:
        print(f"nbpkg: this needs about {needs}.", file=sys.stderr)
