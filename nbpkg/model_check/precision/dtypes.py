"""Tracks which dtype each module really computes in."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nbpkg.model_check.precision.difference import DType, coarsest, float_dtypes, rounding_error
from nbpkg.model_check.precision.hooks import BoundaryHooks, Site
from nbpkg.runtime import tf32
from nbpkg.runtime.deviations import Deviation, deviation_of
from nbpkg.runtime.devices import active_autocast
from nbpkg.runtime.dispatch import tensors_in
from nbpkg.runtime.float64 import HALVES, is_inexact
from nbpkg.runtime.private import TorchDispatchMode


class DtypeTracker(TorchFunctionMode):
    """Watches a step, and finds the coarsest dtype that each module both used and was expected to use.

    Expected are the dtypes of its weights, of its inputs and of an active autocast, and TF32 or its like where
    the device's settings allow that. So a hidden cast to any other dtype does not widen the tolerance.

    Attributes:
        tf32_formats: By module, the formats such as TF32 that its operators may have used.
        deviations: An NPU's known deviations, with the modules that meet them.
        indexing: The modules whose backward adds into a table, row by row.
        producers: By module, whose tensors reach it without crossing a boundary, as in a cache object.
        consumers: By module, who uses its tensors or its weights in that way.
    """

    def __init__(self, hooks: BoundaryHooks, device: torch.device) -> None:
        super().__init__()
        self.hooks, self.device = hooks, device
        self.autocasts: set[torch.dtype] = set()
        self.tf32_formats: dict[str, set[str]] = defaultdict(set)
        self.deviations: dict[Deviation, list[str]] = defaultdict(list)
        self.indexing: set[str] = set()
        self.producers: dict[str, set[str]] = defaultdict(set)
        self.consumers: dict[str, set[str]] = defaultdict(set)
        self._allowed_formats = tf32.allowed_formats(device)
        self._used: dict[tuple[str, str], set[torch.dtype]] = defaultdict(set)  # by module and direction
        self._expected: dict[str, set[torch.dtype]] = defaultdict(set)
        self._model_dtypes = float_dtypes(hooks.model.parameters())
        self._made_by = WeakIdKeyDictionary()
        for name, parameter in hooks.model.named_parameters():
            self._made_by[parameter] = name.rpartition(".")[0]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self, _OperatorWatcher(self):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = [tensor for tensor in tensors_in(result) if is_inexact(tensor)]
        if outputs and not self.hooks.in_backward:
            self._note_function(self.hooks.current_module, tensors_in((args, kwargs)), outputs)
        return result

    def _note_function(self, module: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if autocast := active_autocast(self.device):
            self._expected[module].add(autocast)
            self.autocasts.add(autocast)
        for tensor in inputs:
            if (producer := self._made_by.get(tensor, module)) != module:
                self.consumers[producer].add(module)
                if isinstance(tensor, nn.Parameter):
                    self._expected[module] |= float_dtypes([tensor])
                else:
                    self.producers[module].add(producer)
        for tensor in outputs:
            self._made_by.setdefault(tensor, module)

    def note_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        module, dtypes = self.hooks.current_module, float_dtypes(tensors_in(result))
        self._used[module, "forward"] |= dtypes
        if torch.float32 in dtypes and (name := tf32.format_of(func._opname, self._allowed_formats)):
            self.tf32_formats[module].add(name)
        if self.device.type == "npu" and (deviation := deviation_of(func, args, kwargs)):
            self.deviations[deviation].append(module or "the model")
        if func._opname in ("embedding", "index", "index_select", "gather"):
            self.indexing.add(module)

    def note_boundary(self, site: Site, value: Tensor) -> None:
        dtypes = float_dtypes([value])
        self._used[site.module, site.direction] |= dtypes
        if site.direction == "forward":
            self._expected[site.consumer] |= dtypes
            self._expected[site.module] |= dtypes & {*self._model_dtypes, active_autocast(self.device)}

    def dtype(self, module: str, direction: str) -> DType:
        """Returns the dtype to judge a module by. Its producers count, and in backward its consumers too."""
        sources = [(each, "forward") for each in {module, *self.producers[module]}]
        if direction == "backward":
            sources += [(module, "backward"), *((each, "forward") for each in self.consumers[module])]
        found = {dtype for source in sources for dtype in self._used_as_expected(*source)}
        return coarsest(found or self._weight_dtypes(module))

    def score_dtype(self, module: str) -> DType:
        """Returns the coarsest dtype that a module's scores may have passed through so far."""
        expected = self._expected[module] | self._weight_dtypes(module)
        return coarsest({self.dtype(module, "forward"), *expected})

    def hidden_cast(self, module: str) -> torch.dtype | None:
        """Returns an unexpected half dtype that a module's forward used, if it is coarser than its own."""
        used = coarsest(self._used[module, "forward"] & set(HALVES))
        return used if rounding_error(used) > rounding_error(self.dtype(module, "forward")) else None

    def _used_as_expected(self, module: str, direction: str) -> set[DType]:
        used = self._used[module, direction]
        if direction == "backward" and module in self.hooks.modules:
            used = used | float_dtypes(self.hooks.modules[module].parameters(recurse=False))
        expected = self._expected[module] | self._weight_dtypes(module) | {torch.float32}
        return {*(used & expected), *self.tf32_formats.get(module, ())}

    def _weight_dtypes(self, module: str) -> set[torch.dtype]:
        """Returns the dtypes of a module's weights, or of the model's if it has none."""
        owner = self.hooks.modules.get(module, self.hooks.model)
        return float_dtypes(owner.parameters()) or self._model_dtypes


class _OperatorWatcher(TorchDispatchMode):
    """Shows the tracker the operators inside composite functions, such as an LSTM under autocast."""

    def __init__(self, tracker: DtypeTracker) -> None:
        super().__init__()
        self.tracker = tracker

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.tracker.hooks.in_backward:
            self.tracker.note_operator(func, args, kwargs, result)
        return result
