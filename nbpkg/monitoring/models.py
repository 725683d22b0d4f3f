"""A job's models: their modules, parameters and buffers by name, and whose outputs to record."""

import sys
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from nbpkg.monitoring import sampling
from nbpkg.monitoring.parameters import clean_name, describe_tensor
from nbpkg.monitoring.sampling import Named
from nbpkg.runtime import private
from nbpkg.step.wrappers import name_of, nesting

MAX_MODULES = 100  # of a model whose outputs are recorded, unless it has more layers
_SAMPLES_PER_STEP = 23_000  # float32 values, which keeps a step under 100 KiB


class KnownModule(NamedTuple):
    name: str
    level: int | None  # of nesting inside a layer, or None if its output is never recorded
    model: Callable[[], Any]  # a weak reference


class Models:
    """Keeps a model alive only until the end of a step that has called it."""

    def __init__(self) -> None:
        self.width = 0  # samples for each tensor, chosen by the size of the first model
        self.prefixes: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # of each model's names
        self.modules: WeakKeyDictionary[nn.Module, KnownModule] = WeakKeyDictionary()
        self.start_step()

    def start_step(self) -> None:
        self.in_step: dict[str, nn.Module] = {}  # the models that this step has called, by prefix
        self._listed: list[Named] | None = None
        self._with_buffers: list[tuple[str, nn.Module]] = []
        self._loose: dict[str, Tensor] = {}  # parameters that belong to no known model

    def add(self, module: nn.Module) -> None:
        """Adds the model that this module is, or is a part of."""
        model = _owner_of(module)
        # A known model may have been wrapped since.
        inner = {each for each in model.modules() if each in self.prefixes}
        prefix = next((self.prefixes.pop(each) for each in inner), None)
        if prefix is None:
            names = [
                "",
                f"{name_of(model)}.",
                *(f"{name_of(model)}#{n}." for n in range(2, len(self.prefixes) + 2)),
            ]
            prefix = next(name for name in names if name not in self.prefixes.values())
        self.prefixes[model] = prefix
        named = {module: (prefix + clean_name(path)).rstrip(".") for path, module in model.named_modules()}
        levels = _levels(model, named)
        for module, name in named.items():
            self.modules[module] = KnownModule(name, levels.get(module), weakref.ref(model))
        rows = 4 * sum(each.requires_grad for each in model.parameters()) + 2 * len(levels)
        self._choose_width(rows + len(list(nn.Module.buffers(model))))

    def _choose_width(self, rows: int) -> None:
        self.width = self.width or max(2, min(sampling.MAX_SAMPLES, _SAMPLES_PER_STEP // max(rows, 1) - 3))

    def add_parameters_of(self, optimizer: Any) -> None:
        """Adds what an optimizer holds and no call of this step has shown, as when two share one backward."""
        missing = {id(each): each for group in optimizer.param_groups for each in group["params"]}
        if missing.keys() <= {id(each.tensor) for each in self.parameters()} and self.width:
            return
        self._listed, numbers = None, {key: number for number, key in enumerate(missing)}
        for model, prefix in sorted(self.prefixes.items(), key=lambda item: item[1] not in self.in_step):
            if missing and [missing.pop(id(each)) for each in model.parameters() if id(each) in missing]:
                self.in_step[prefix] = model
        self._loose = {f"parameter {numbers[key]} of the optimizer": each for key, each in missing.items()}
        self._choose_width(4 * len(numbers))

    def auxiliary_parameters(self, held: Collection[str]) -> set[str]:
        """Returns those of a teacher or a loss network: in eval mode and not `held`, while others train."""
        modes = {
            prefix + clean_name(f"{path}.{name}".lstrip(".")): module.training
            for prefix, model in self.in_step.items()
            for path, module in model.named_modules()
            for name in module._parameters
        }
        is_training = any(modes.get(name) for name in held)
        return {name for name, training in modes.items() if is_training and not training and name not in held}

    def list_parameters_again(self) -> None:
        """Only a model call or a backward can replace them, as FSDP2's do."""
        self._listed = None

    def parameters(self) -> list[Named]:
        """Returns those of this step's models."""
        if self._listed is None:
            modules = [
                (prefix + clean_name(path) + "." * bool(clean_name(path)), module)
                for prefix, model in self.in_step.items()
                for path, module in model.named_modules()
            ]
            self._with_buffers = [(path, module) for path, module in modules if module._buffers]
            self._listed = _members(modules, "_parameters")
            self._listed += [describe_tensor(name, each) for name, each in self._loose.items()]
        return self._listed

    def buffers(self) -> list[Named]:
        self.parameters()
        return [each for each in _members(self._with_buffers, "_buffers") if sampling.can_sample(each.tensor)]


def _members(modules: list[tuple[str, nn.Module]], kind: str) -> list[Named]:
    """Returns the modules' parameters or buffers, each under its first name."""
    found: dict[int, Named] = {}
    for path, module in modules:
        for name, tensor in vars(module)[kind].items():
            if tensor is not None and id(tensor) not in found:
                found[id(tensor)] = describe_tensor(path + name, tensor)
    return list(found.values())


def _levels(model: nn.Module, names: dict[nn.Module, str]) -> dict[nn.Module, int]:
    """Returns the modules whose outputs may be recorded, and how deep each is inside a layer."""
    lists = [each for each in names if isinstance(each, nn.ModuleList | nn.Sequential) and len(each)]
    layers = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=None)
    top = 0 if layers is None else names.get(layers[0], "").count(".")
    skipped = (nn.ModuleList, nn.ModuleDict, nn.Identity, private.Dropout)
    wrappers = list(nesting(model).values())[:-1]
    outermost: dict[str, nn.Module] = {}  # a checkpoint wrapper has the name of what it wraps
    for module, name in names.items():
        if not isinstance(module, skipped) and module not in wrappers and name != names[model]:
            outermost.setdefault(name, module)
    levels = {module: max(0, name.count(".") - top) for name, module in outermost.items()}
    limit = max(1, sorted(levels.values())[MAX_MODULES]) if len(levels) > MAX_MODULES else MAX_MODULES
    return {module: level for module, level in levels.items() if level < limit}


def _owner_of(module: nn.Module) -> nn.Module:
    """Returns the outermost module whose method is calling this one, such as a LightningModule's `training_step`."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(owner, nn.Module) and any(each is module for each in owner.modules()):
            module = owner
    return module
