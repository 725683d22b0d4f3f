"""Makes runs in different dtypes take the same path: replays RNG outputs and tie breaks."""

import math
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nbpkg.model_check.precision.hooks import BoundaryHooks, Key
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.dispatch import RANDOM_LAYERS, arguments_by_name, public_outputs, tensors_in
from nbpkg.runtime.float64 import HALVES, INDEX_OUTPUT, selected_values
from nbpkg.runtime.pooling import POOLS, are_same_indices, chosen_indices, pooled
from nbpkg.runtime.private import TorchDispatchMode, unobserved

TensorsByKey = MutableMapping[Key, list[Tensor]]

_COPIES = ("_to_copy", "clone", "copy_")  # a run in another dtype, or on another device, makes other copies
_SELECTIONS = (*INDEX_OUTPUT, "cummax", "cummin")
_CHOICES = ("topk", "max", "min", "argmax", "argmin")


@dataclass
class Replay:
    """What one run records for later runs, or takes from an earlier one.

    Attributes:
        rng_outputs: Random numbers, and everything that is computed from them alone.
        tie_breaks: The indices of `topk` and its like, and the tensors that are handed to NumPy.
        tolerance: By module, the relative difference between two scores that rounding alone can make. Tie
            breaks are replayed where they are within it. With None, they are recorded.
        replays_rng: Whether RNG outputs are replayed, and not recorded.
        rng_calls: The key of each random operator that the run calls is added to it.
        changed: By module, the share of a `topk`'s or an `argmax`'s choices that replaying changed, if that is over 1%,
            and the largest score.
    """

    rng_outputs: TensorsByKey
    tie_breaks: TensorsByKey
    tolerance: Callable[[str], float] | None = None
    replays_rng: bool = False
    rng_calls: set[Key] = field(default_factory=set)
    changed: dict[str, tuple[float, float]] = field(default_factory=dict)

    @contextmanager
    def active(self, hooks: BoundaryHooks) -> Iterator[None]:
        with _RngMode(self, hooks), _IndexMode(self, hooks), _NumPyMode(self, hooks):
            yield

    def earlier_tie_break(self, key: Key, value: Tensor) -> Tensor | None:
        """Returns the recorded counterpart of a value, if there is one. When recording, it stores the value."""
        if self.tolerance is None:
            self.tie_breaks.setdefault(key, [value.detach().to(CPU, copy=True)])
            return None
        return self.tie_breaks[key][0] if key in self.tie_breaks else None

    def is_near_tie(self, module: str, ours: Tensor, theirs: Tensor) -> bool:
        assert self.tolerance
        allowed = self.tolerance(module) * ours.nan_to_num(0, 0, 0).abs().max()
        return bool((ours - theirs).nan_to_num().abs().max() <= allowed)


class _RngMode(TorchDispatchMode):
    """Records or replays RNG outputs and what is computed from them alone, such as a drop path's mask."""

    def __init__(self, replay: Replay, hooks: BoundaryHooks) -> None:
        super().__init__()
        self.replay, self.hooks = replay, hooks
        self._random = WeakIdKeyDictionary()  # the tensors that depend on random numbers alone

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, inputs, outputs = func._opname, tensors_in((args, kwargs)), tensors_in(result)
        is_seeded = torch.Tag.nondeterministic_seeded in func.tags
        is_rng = is_seeded and not any(word in name for word in RANDOM_LAYERS)
        if not is_rng and not (inputs and all(tensor in self._random for tensor in inputs)):
            for tensor in outputs:
                self._random.pop(tensor, None)
            return result
        if not is_rng and len(func._schema.returns) > 1:  # what it saves for backward depends on the device
            outputs = [result[number] for number in sorted(public_outputs(func))]
        if name == "rrelu_with_noise":
            outputs.append(args[1])  # backward reads the slopes from there
        self._random.update(dict.fromkeys(outputs))
        if outputs and not func.is_view and name not in _COPIES:
            key = self.hooks.next_key(name, tuple(outputs[0].shape))
            self._record_or_replay(key, outputs)
            if is_rng:
                self.replay.rng_calls.add(key)
        return result

    @unobserved()
    def _record_or_replay(self, key: Key, outputs: list[Tensor]) -> None:
        recorded = self.replay.rng_outputs
        if not self.replay.replays_rng:
            recorded.setdefault(key, [tensor.to(CPU, copy=True) for tensor in outputs])
        elif key in recorded:
            for tensor, earlier in zip(outputs, recorded[key], strict=True):
                tensor.copy_(earlier)


class _IndexMode(TorchDispatchMode):
    """Keeps rounding from changing the indices of a `topk`, and so from sending a token to another expert."""

    def __init__(self, replay: Replay, hooks: BoundaryHooks) -> None:
        super().__init__()
        self.replay, self.hooks = replay, hooks
        # For a pooling that saves no plain indices, by the storage that it saves: its own, and the earlier ones.
        self._rerouted = WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, Tensor]]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func._opname
        if name.removesuffix("_backward") in POOLS and name not in POOLS:
            return self._reroute(result, args[0], args[-1], POOLS[name.removesuffix("_backward")])
        if name not in _SELECTIONS and name not in POOLS:
            return result
        scores, (*values, saved) = args[0], tensors_in(result)
        gives_indices = name in POOLS or not saved.is_floating_point()
        if gives_indices and scores.is_floating_point() and scores.ndim and scores.numel():
            options = arguments_by_name(func, args, kwargs)
            indices = chosen_indices(func, options, saved) if name in POOLS else saved
            self._record_or_replay(name, scores, options, indices, values, saved)
        return result

    @unobserved()
    def _record_or_replay(
        self, name: str, scores: Tensor, options: Any, indices: Tensor, values: list[Tensor], saved: Tensor
    ) -> None:
        """Overwrites an operator's outputs, `values` and `saved`, if its `indices` differ only in near ties."""
        indices = indices.to(CPU, copy=True)
        key = self.hooks.next_key(name, tuple(scores.shape), tuple(indices.shape))
        earlier = self.replay.earlier_tie_break(key, indices)
        if earlier is None or are_same_indices(earlier, indices):
            return
        select, dim = (pooled, POOLS[name]) if name in POOLS else (selected_values, options["dim"])
        compared = [select(scores, each.to(scores.device).long(), dim) for each in (indices, earlier)]
        ours, theirs = compared
        if not options.get("sorted", True):
            compared = [each.sort(dim).values for each in compared]
        if self.replay.is_near_tie(self.hooks.current_module, *compared):
            if name in _CHOICES:
                changed = ours != theirs
                if name == "topk":
                    changed = _left_out(scores.cpu(), dim, indices, earlier)
                self._note_changes(int(changed.sum()), ours)
            if are_same_indices(saved, indices):
                saved.copy_(earlier)
            else:
                self._rerouted[saved.untyped_storage()] = indices, earlier
            for each in values:
                each.copy_(torch.where(ours == theirs, each, theirs))  # a wrong value stays wrong

    def _note_changes(self, count: int, ours: Tensor) -> None:
        """Each near tie is harmless, but if many choices are near ties, rounding is what decides them."""
        module = self.hooks.current_module
        if count - 2 * math.sqrt(count) > ours.numel() / 100:
            found = count / ours.numel(), float(ours.nan_to_num(0, 0, 0).abs().max())
            self.replay.changed[module] = max(found, self.replay.changed.get(module, found))

    @unobserved()
    def _reroute(self, result: Tensor, gradient: Tensor, saved: Tensor, dims: int) -> Tensor:
        """Moves a pooling's gradient from the elements that the device chose to the earlier ones."""
        if saved.untyped_storage() not in self._rerouted:
            return result
        ours, earlier = (each.flatten(-dims) for each in self._rerouted[saved.untyped_storage()])
        moved = gradient.cpu().double().flatten(-dims) * (ours != earlier)
        total = result.cpu().double().flatten(-dims)
        total = total.scatter_add(-1, ours, -moved).scatter_add(-1, earlier, moved)
        return result.copy_(total.view(result.shape).to(result.dtype))


def _left_out(scores: Tensor, dim: int, indices: Tensor, earlier: Tensor) -> Tensor:
    """Returns which earlier choices a `topk` has not made. A tie counts only in half precision, which causes ties."""
    if scores.dtype in HALVES:
        return torch.ones_like(scores, dtype=torch.bool).scatter(dim, indices, False).gather(dim, earlier)
    (low, high), theirs = (
        scores.gather(dim, indices).aminmax(dim=dim, keepdim=True),
        scores.gather(dim, earlier),
    )
    return (theirs < low) | (theirs > high)


class _NumPyMode(TorchFunctionMode):
    """Keeps rounding from changing what NumPy code decides, such as which boxes a detector's matcher pairs."""

    def __init__(self, replay: Replay, hooks: BoundaryHooks) -> None:
        super().__init__()
        self.replay, self.hooks = replay, hooks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__) and args[0].is_floating_point() and args[0].numel():
            value, key = args[0], self.hooks.next_key("numpy", tuple(args[0].shape))
            with unobserved():
                if (earlier := self.replay.earlier_tie_break(key, value)) is not None:
                    earlier = earlier.to(value, copy=True)
                    if self.replay.is_near_tie(self.hooks.current_module, value.detach(), earlier):
                        value = earlier
                value = value.float() if value.dtype == torch.bfloat16 else value  # NumPy has no bfloat16
            args = (value, *args[1:])
        return func(*args, **(kwargs or {}))
