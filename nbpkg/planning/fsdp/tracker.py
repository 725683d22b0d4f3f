"""Runs floating-point operators on fake tensors, and logs every allocation."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary, finalize

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from nbpkg.errors import Error
from nbpkg.planning.tracing.meta_kernels import MetaTensorTracker
from nbpkg.runtime import private
from nbpkg.runtime.dispatch import tensors_in

_MAX_REAL = 2**23  # elements
_MAX_OPERATORS = 60_000  # in one pass


class FakeTensorTracker(MetaTensorTracker):
    """Keeps tokens, positions and scalars real, so that transformers takes the branches of a real step.

    With fake positions it would build a mask for packed sequences, and fused attention would not be causal.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fake_mode = private.FakeTensorMode(allow_non_fake_inputs=True)
        self.events: list[tuple[int, int, Any]] = []  # a storage's number, its change in bytes, and the label
        self._storages = WeakKeyDictionary[UntypedStorage, int]()
        self._sizes: list[int] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        resize = UntypedStorage.resize_

        def tracked_resize(storage: UntypedStorage, size: int) -> UntypedStorage:
            """FSDP frees and restores its gathered weights so, and the dispatcher does not see it."""
            self._resize(self.number(storage), size)
            return resize(storage, size)

        self.events.clear()
        with mock.patch.object(UntypedStorage, "resize_", tracked_resize), super().running():
            yield

    def number(self, storage: UntypedStorage) -> int:
        """Returns the number of a storage. One that is new counts as allocated from now on."""
        if (number := self._storages.get(storage)) is None:
            number = self._storages[storage] = len(self._sizes)
            self._sizes.append(0)
            self._resize(number, storage.nbytes())
            finalize(storage, self._resize, number, 0)
        return number

    def _resize(self, number: int, size: int) -> None:
        change, self._sizes[number] = size - self._sizes[number], size
        self.allocated += change
        self.events.append((number, change, self.label))

    def peak(self) -> tuple[int, int]:
        """Returns the most bytes that were allocated in the last `running` scope, and after how many events."""
        totals = list(accumulate((change for _, change, _ in self.events), initial=0))
        return self.allocated - totals[-1] + max(totals), totals.index(max(totals))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # its operators on the local shards come here
        if (
            func.namespace == "prim" or private.active_fake_mode()
        ):  # DTensor infers shapes in a mode of its own
            return func(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        result = self._run(func, args, kwargs, inputs)
        if not func.is_view:
            outputs = tensors_in(result)
            for tensor in outputs:
                self.number(tensor.untyped_storage())
            self.count_operator(func, args, kwargs, result, inputs, outputs)
            if self.passes[self.label].operators > _MAX_OPERATORS:
                raise Error(f"A pass has over {_MAX_OPERATORS:,} operators. It may loop over the tokens.")
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        is_lookup = func is torch.ops.aten.embedding.default and not isinstance(args[1], private.FakeTensor)
        if is_lookup and (index := int(args[1].max())) >= len(args[0]):
            raise Error(
                f"An embedding of {len(args[0]):,} rows is asked for row {index:,}. Shorten the sequences."
            )
        if any(isinstance(each, private.FakeTensor) for each in inputs):
            return func(*args, **kwargs)
        if not (func.is_view or private.is_mutable(func)):
            with suppress(RuntimeError), self.fake_mode:  # it raises if the output's shape depends on values
                result = func(*args, **kwargs)
                if any(
                    each.numel() > (1 if each.is_floating_point() else _MAX_REAL)
                    for each in tensors_in(result)
                ):
                    return result
        return func(*args, **kwargs)
