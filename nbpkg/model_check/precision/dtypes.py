"""Which dtype each module really computes in, and how fine a dtype is."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nbpkg.model_check.precision.taps import Place, Taps
from nbpkg.runtime import tf32
from nbpkg.runtime.deviations import Deviation, deviation_of
from nbpkg.runtime.private import TorchDispatchMode
from nbpkg.step.autocast import active_autocast
from nbpkg.step.tensors import tensors_in

HALVES = (torch.float16, torch.bfloat16)
MARGIN = 4  # how many roundings a sound module may err by
MASKED = -3e4  # a mask holds its dtype's lowest number, and float16's is the highest of those
_ACCUMULATION = 2**-19  # long sums in float32 lose more than one rounding

Row = tuple[str, str]  # a module and a direction
DType = torch.dtype | str  # a string names what float32 operands may be rounded to, such as "tf32"
AnyDType = TypeVar("AnyDType", bound=DType)


def unit(dtype: DType) -> float:
    """Returns the relative error of one rounding."""
    return (tf32.ROUNDOFF[dtype] if isinstance(dtype, str) else torch.finfo(dtype).eps / 2) + _ACCUMULATION


def coarsest(dtypes: Iterable[AnyDType]) -> AnyDType | torch.dtype:
    return max(dtypes, key=lambda each: (unit(each), each == torch.float16, str(each)), default=torch.float32)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def dtypes_of(tensors: Iterable[Tensor]) -> set[torch.dtype]:
    return {tensor.dtype.to_real() for tensor in tensors if is_inexact(tensor)}


class _Operators(TorchDispatchMode):
    """Sees the dtypes inside torch's compound functions too, such as an LSTM's under autocast."""

    def __init__(self, dtypes: "Dtypes") -> None:
        super().__init__()
        self.dtypes = dtypes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, module = func(*args, **(kwargs or {})), self.dtypes.taps.running
        if self.dtypes.taps.in_backward:
            return result
        made = dtypes_of(tensors_in(result))
        self.dtypes.used[module, "forward"] |= made
        if torch.float32 in made and (name := tf32.format_of(func._opname, self.dtypes.formats)):
            self.dtypes.reduced[module].add(name)
        if self.dtypes.device.type == "npu" and (known := deviation_of(func, args, kwargs)):
            self.dtypes.deviations[known].append(module or "the model")
        if func._opname in ("embedding", "index", "index_select", "gather"):
            self.dtypes.indexing.add(module)
        return result


class Dtypes(TorchFunctionMode):
    """Watches a step, and tells the coarsest dtype that each module used and had a right to.

    A module has a right to the dtypes of its weights, of what it is given, and of an autocast that is on, and to
    TF32 or its like where the device's settings allow that. So a hidden cast to any other earns no allowance.
    """

    def __init__(self, taps: Taps, device: torch.device) -> None:
        super().__init__()
        self.taps, self.device = taps, device
        self.formats = tf32.allowed_formats(device)
        self.reduced: dict[str, set[str]] = defaultdict(
            set
        )  # those of them that each module's operators may use
        self.deviations: dict[Deviation, list[str]] = defaultdict(
            list
        )  # an NPU's, with the modules that meet them
        self.autocasts: set[torch.dtype] = set()
        self.takers: dict[str, set[str]] = defaultdict(set)  # who uses a module's tensors, past its edges
        self.indexing: set[str] = set()  # modules whose backward adds into a table, row by row
        self.givers: dict[str, set[str]] = defaultdict(set)  # whose tensors a module uses, past its edges
        self.used: dict[Row, set[torch.dtype]] = defaultdict(set)
        self._rights: dict[str, set[torch.dtype]] = defaultdict(set)
        self._makers = WeakIdKeyDictionary()
        self._of_model = dtypes_of(taps.model.parameters())
        for name, parameter in taps.model.named_parameters():
            self._makers[parameter] = name.rpartition(".")[0]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self, _Operators(self):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = [tensor for tensor in tensors_in(result) if is_inexact(tensor)]
        if made and not self.taps.in_backward:
            self._note(self.taps.running, tensors_in((args, kwargs)), made)
        return result

    def _note(self, module: str, taken: list[Tensor], made: list[Tensor]) -> None:
        if autocast := active_autocast(self.device):
            self._rights[module].add(autocast)
            self.autocasts.add(autocast)
        for tensor in taken:
            if (maker := self._makers.get(tensor, module)) != module:
                self.takers[maker].add(module)
                if isinstance(tensor, nn.Parameter):
                    self._rights[module] |= dtypes_of([tensor])
                else:
                    self.givers[module].add(maker)
        for tensor in made:
            self._makers.setdefault(tensor, module)

    def note_edge(self, place: Place, value: Tensor) -> None:
        dtypes = dtypes_of([value])
        self.used[place.module, place.direction] |= dtypes
        if place.direction == "forward":
            self._rights[place.taker] |= dtypes
            self._rights[place.module] |= dtypes & self._of_model

    def of(self, module: str, direction: str) -> DType:
        """Returns the dtype to judge a row by. It counts the modules whose work reaches it past the edges."""
        found = set().union(*(self._own(each, "forward") for each in {module, *self.givers[module]}))
        if direction == "backward":
            found = found.union(self._own(module, "backward"))
            found = found.union(*(self._own(each, "forward") for each in self.takers[module]))
        return coarsest(found or self._weights(module))

    def tie_dtype(self, module: str) -> DType:
        """Returns the coarsest dtype that a module's scores may have been through so far."""
        return coarsest({self.of(module, "forward"), *self._rights[module], *self._weights(module)})

    def hidden(self, module: str) -> torch.dtype | None:
        """Returns a dtype that a module's forward used with no right to, if it is coarser than its own."""
        used = coarsest(self.used[module, "forward"] & set(HALVES))
        return used if unit(used) > unit(self.of(module, "forward")) else None

    def _own(self, module: str, direction: str) -> set[DType]:
        used = self.used[module, direction]
        if direction == "backward" and module in self.taps.modules:
            used = used | dtypes_of(self.taps.modules[module].parameters(recurse=False))
        rightful = used & (self._rights[module] | self._weights(module) | {torch.float32})
        return {*rightful, *self.reduced.get(module, ())}

    def _weights(self, module: str) -> set[torch.dtype]:
        """Returns the dtypes of a module's weights, or those of the model's if it has none."""
        owner = self.taps.modules.get(module, self.taps.model)
        return dtypes_of(owner.parameters()) or self._of_model
