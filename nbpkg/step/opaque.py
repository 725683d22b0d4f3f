"""Helpers for detecting opaque kernels: Triton, NumPy or C++ code that torch's dispatcher never sees.

Such a kernel usually runs inside a custom autograd Function, and fills memory that no operator writes to.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch import UntypedStorage

from nbpkg.runtime import private

# Takes the Function's class, the call to make, and its arguments.
FunctionHook = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def intercept_functions(hook: FunctionHook) -> AbstractContextManager[Any]:
    """Routes the forward of every custom autograd Function through `hook`.

    Patching the base class also reaches an `apply` that was bound earlier, as in `op = Op.apply`.
    """

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(function, super(private.FunctionBase, function).apply, args, kwargs)  # type: ignore[misc]

    return mock.patch.object(private.FunctionBase, "apply", classmethod(apply))


def allocates_only(operator_name: str) -> bool:
    """Returns whether an operator, such as `empty_like`, returns uninitialized memory."""
    return "empty" in operator_name.split("_")


class WriteTracker:
    """Tracks which storages operators wrote. Reading one that was only allocated reveals an opaque kernel."""

    def __init__(self) -> None:
        self.written = weakref.WeakSet[UntypedStorage]()
        self._allocated = weakref.WeakKeyDictionary[UntypedStorage, object]()

    def note_allocated(self, storages: Iterable[UntypedStorage], owner: object = None) -> None:
        """Records uninitialized storages. `owner` tells allocators apart, such as calls of Functions."""
        self._allocated.update(dict.fromkeys(storages, owner))

    def uninitialized(self, storages: Iterable[UntypedStorage], owner: object = None) -> list[UntypedStorage]:
        """Returns those of `storages` that `owner` allocated and no operator has written since."""
        allocated = (each for each in storages if each in self._allocated and self._allocated[each] is owner)
        return [each for each in allocated if each not in self.written]
