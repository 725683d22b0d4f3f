"""What a step draws by chance or decides by a hair, taped in one run so that another can do the same."""

from collections.abc import Callable, Hashable, MutableMapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nbpkg.model_check.precision.taps import Taps, unobserved
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.pooling import POOLS, are_same_indices, chosen_indices, pooled
from nbpkg.runtime.private import TorchDispatchMode, by_name
from nbpkg.step.operators import RANDOM_LAYERS, public_outputs
from nbpkg.step.tensors import tensors_in

Tape = MutableMapping[Hashable, list[Tensor]]
Tie = Callable[[str], float]  # for a module, the relative difference that rounding alone can make

_COPIES = ("_to_copy", "clone", "copy_")  # a run in another dtype, or on another device, has other ones
_PICKS = ("topk", "sort", "max", "min", "argmax", "argmin", "cummax", "cummin", "kthvalue", "median")


class Draws(TorchDispatchMode):
    """Tapes random numbers, and all that is computed from them alone, or plays an earlier tape.

    So a drop path keeps the same samples in every dtype, even where its threshold is a matter of rounding.
    """

    def __init__(self, taps: Taps, earlier: Tape | None = None) -> None:
        super().__init__()
        self.taps, self.earlier = taps, earlier
        self.tape: Tape = {}
        self.serials: set[Hashable] = set()  # of the draws themselves
        self._drawn = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, taken, made = func._opname, tensors_in((args, kwargs)), tensors_in(result)
        draws = torch.Tag.nondeterministic_seeded in func.tags and not any(
            word in name for word in RANDOM_LAYERS
        )
        if not draws and not (taken and all(tensor in self._drawn for tensor in taken)):
            for tensor in made:
                self._drawn.pop(tensor, None)
            return result
        if not draws and len(func._schema.returns) > 1:  # what it keeps for backward differs between devices
            made = [result[number] for number in sorted(public_outputs(func))]
        if name == "rrelu_with_noise":
            made.append(args[1])  # backward reads the slopes from there
        self._drawn.update(dict.fromkeys(made))
        if made and not func.is_view and name not in _COPIES:
            serial = self.taps.serial(name, tuple(made[0].shape))
            self._tape(serial, made)
            if draws:
                self.serials.add(serial)
        return result

    def _tape(self, serial: Hashable, made: list[Tensor]) -> None:
        with unobserved():
            if self.earlier is None:
                self.tape.setdefault(serial, [tensor.to(CPU, copy=True) for tensor in made])
            elif serial in self.earlier:
                for tensor, earlier in zip(made, self.earlier[serial], strict=True):
                    tensor.copy_(earlier)


class Picks(TorchDispatchMode):
    """Tapes the indices of each `topk`, `argmax` and the like, or takes earlier ones that differ in near ties.

    Otherwise rounding alone would send a token to another expert.
    """

    def __init__(self, taps: Taps, tape: Tape, tie: Tie | None = None) -> None:
        super().__init__()
        self.taps, self.tape, self.tie = taps, tape, tie
        # For a pooling that keeps no plain indices, by the storage of what it keeps: its own, and those to follow.
        self._rerouted = WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, Tensor]]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func._opname
        if name.removesuffix("_backward") in POOLS and name not in POOLS:
            with unobserved():
                return self._reroute(result, args[0], args[-1], POOLS[name.removesuffix("_backward")])
        if name not in (*_PICKS, *POOLS) or not args[0].is_floating_point() or not args[0].ndim:
            return result
        *values, kept = tensors_in(result)
        if (kept.is_floating_point() and name not in POOLS) or not args[0].numel():
            return result
        scores, options = args[0], by_name(func, args, kwargs)
        indices = chosen_indices(func, options, kept) if name in POOLS else kept
        with unobserved():
            indices = indices.to(CPU, copy=True)
            serial = self.taps.serial(name, tuple(scores.shape), tuple(indices.shape))
            if self.tie is None:
                self.tape.setdefault(serial, [indices])
            elif serial in self.tape and not are_same_indices(earlier := self.tape[serial][0], indices):
                choose = (
                    partial(pooled, dims=POOLS[name])
                    if name in POOLS
                    else partial(_picked, dim=options["dim"])
                )
                own, theirs = (choose(scores, each.to(scores.device).long()) for each in (indices, earlier))
                compared = (
                    each if options.get("sorted", True) else each.sort(options["dim"]).values
                    for each in (own, theirs)
                )
                if _near(next(compared), next(compared), self.tie(self.taps.running)):
                    if are_same_indices(kept, indices):
                        kept.copy_(earlier)
                    else:
                        self._rerouted[kept.untyped_storage()] = indices, earlier
                    for each in values:
                        each.copy_(torch.where(own == theirs, each, theirs))  # a wrong value stays wrong
        return result

    def _reroute(self, result: Tensor, gradient: Tensor, kept: Tensor, dims: int) -> Tensor:
        """Moves a pooling's gradient from the elements that the device chose to the earlier ones."""
        if kept.untyped_storage() not in self._rerouted:
            return result
        own, earlier = (each.flatten(-dims) for each in self._rerouted[kept.untyped_storage()])
        moved = gradient.cpu().double().flatten(-dims) * (own != earlier)
        total = (
            result.cpu().double().flatten(-dims).scatter_add(-1, own, -moved).scatter_add(-1, earlier, moved)
        )
        return result.copy_(total.view(result.shape).to(result.dtype))


class Exports(TorchFunctionMode):
    """Tapes what is handed to NumPy, or hands over an earlier run's values where they are near its own.

    Otherwise rounding alone would make a detector's matcher pair other boxes.
    """

    def __init__(self, taps: Taps, tape: Tape, tie: Tie | None = None) -> None:
        super().__init__()
        self.taps, self.tape, self.tie = taps, tape, tie

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__) and args[0].is_floating_point() and args[0].numel():
            own, serial = args[0], self.taps.serial("numpy", tuple(args[0].shape))
            with unobserved():
                if self.tie is None:
                    self.tape.setdefault(serial, [own.detach().to(CPU, copy=True)])
                elif serial in self.tape:
                    earlier = self.tape[serial][0].to(own, copy=True)
                    own = earlier if _near(own.detach(), earlier, self.tie(self.taps.running)) else own
                args = (own.float() if own.dtype == torch.bfloat16 else own, *args[1:])  # NumPy lacks it
        return func(*args, **(kwargs or {}))


def _picked(scores: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return scores.flatten()[indices]
    kept = indices if indices.ndim == scores.ndim else indices.unsqueeze(dim)
    return scores.gather(dim, kept).view(indices.shape)


def _near(own: Tensor, theirs: Tensor, tie: float) -> bool:
    return bool((own - theirs).nan_to_num().abs().max() <= tie * own.nan_to_num(0, 0, 0).abs().max())
