"""Finds a job's models as they are called, and records each training call's batch, outputs and gradients."""

import inspect
import random
import sys
import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from nbpkg.monitoring import sampling
from nbpkg.monitoring.parameters import Named, clean_name, describe_tensor, megatron_ranks
from nbpkg.monitoring.sampling import Pending
from nbpkg.runtime import private
from nbpkg.runtime.devices import active_autocast, backend
from nbpkg.runtime.dispatch import tensors_in
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.step.batch import Batch
from nbpkg.step.tensors import device_of, local
from nbpkg.step.wrappers import name_of, nesting

MAX_MODULES = 100  # of a model, whose outputs are recorded
_SAMPLES_PER_STEP = 23_000  # float32 values, which keeps a step under 100 KiB
_MAX_OPEN_CALLS = 64  # that wait for their backward; a pipeline stage holds fewer
_MAX_BATCH_BYTES = 256 * 2**20  # of a step, that are copied in case it has a NaN


@dataclass(eq=False)
class ModelCall:
    """An outermost module call with gradients enabled: a model on a micro-batch, or a criterion."""

    module: nn.Module
    name: str
    device: torch.device
    autocast: torch.dtype | None
    rng_before: int
    rng_after: int = 0
    arguments: dict[str, Any] = field(default_factory=dict)  # copies, in case the step has a NaN
    copied_bytes: int = 0
    inputs: dict[str, list[Any]] = field(default_factory=dict)  # the dtype and the shape of each input
    statistics: Pending = field(default_factory=Pending)
    numel: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by kind, name and dtype, in order
    awaits_backward: bool = False
    # These three are only for a step that will be checked.
    batch: Batch | None = None
    output_nodes: dict[int, Any] = field(default_factory=dict)
    output_gradients: dict[int, Tensor] = field(default_factory=dict)


class CallRecorder:
    """The bodies of the global module hooks. `guard` wraps a hook, so that its errors cannot reach the job."""

    def __init__(self, guard: Callable[..., Any], on_new_model: Callable[[], None]) -> None:
        self.width = 0  # samples for each tensor, chosen by the size of the first model
        self.keep_gradients = False
        self.prefixes: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # of each model's names
        self._modules: WeakKeyDictionary[nn.Module, tuple[str, bool, Any]] = WeakKeyDictionary()
        self._guard, self._on_new_model = guard, on_new_model
        self._outermost: nn.Module | None = None
        self._thread = 0
        self._call: ModelCall | None = None
        self.start_step()

    def start_step(self) -> None:
        self.called: set[str] = set()
        self.models: dict[str, nn.Module] = {}  # those that this step has called, by prefix
        self.listed: list[Named] | None = None
        self._loose: dict[str, Tensor] = {}  # parameters that belong to no known model
        self._calls: list[ModelCall] = []
        self._open: list[ModelCall] = []
        self._statistics, self._batch_bytes = Pending(), 0
        self._outermost = self._call = None

    def finish_step(self, even_without_backward: bool = False) -> tuple[list[ModelCall], Pending]:
        """Returns the step's calls and their statistics. A call that no backward reached was an evaluation."""
        for call in self._open if even_without_backward else ():
            call.awaits_backward = False
        self._collect(0)
        return self._calls, self._statistics

    def _collect(self, most_open: int) -> None:
        for call in [call for call in self._open if not call.awaits_backward]:
            self._open.remove(call)
            self._statistics.extend(call.statistics)
            self._calls.append(call)
        while len(self._open) > most_open:
            self._batch_bytes -= self._open.pop(0).copied_bytes

    def before_forward(self, module: nn.Module, _: Any) -> None:
        if self._outermost is not None or private.backward_task() != -1:  # nested, or recomputed in backward
            return
        self._outermost, self._thread = module, threading.get_ident()
        if not torch.is_grad_enabled() or private.is_traced():
            return
        if module not in self._modules and next(module.parameters(), None) is not None:
            self._add_model(_owner_of(module))
        if module in self._modules:
            name, _, model = self._modules[module]
            self.models[self.prefixes[model()]] = model()
            device = device_of(module)
        elif self.models and "Loss" in type(module).__name__:  # its target is part of the batch
            name, device = type(module).__name__, device_of(next(iter(self.models.values())))
        else:
            return
        self._collect(_MAX_OPEN_CALLS)
        self.listed = None
        self._call = ModelCall(module, name, device, active_autocast(device), _rng_hash(device))

    def after_forward(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """`rest` is the keyword arguments and the output, or only the output if the call raised."""
        call = self._call
        if threading.get_ident() != self._thread:
            return
        if module is self._outermost:
            self._outermost = self._call = None
        if call is None or len(rest) < 2 or private.backward_task() != -1:
            return
        name, is_recorded, _ = self._modules.get(module, (call.name, False, None))
        self.called.add(name)
        if (is_recorded or module is call.module) and not private.is_traced():
            outputs = tensors_in(rest[1])
            if (output := _main_output(outputs)) is not None and module in self._modules:
                label = (name or name_of(module)) + megatron_ranks("tp", "pp")
                self._record(call, "forward", label, output)
                if output.requires_grad and not output.is_leaf:
                    output.register_hook(self._guard(partial(self._record, call, "backward", label)))
            if module is call.module:
                self._finish_call(call, Batch(args, rest[0]), outputs)

    def _record(self, call: ModelCall, kind: str, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and sampling.can_sample(tensor) and not private.is_traced():
            key = kind, name, dtype_name(tensor.dtype)
            call.numel[key] += local(tensor).numel()
            call.statistics.add((*key, "norm"), sampling.squared_norm(tensor))
            call.statistics.add((*key, "samples"), sampling.sample(tensor, self.width))

    def _finish_call(self, call: ModelCall, batch: Batch, outputs: list[Tensor]) -> None:
        call.rng_after = _rng_hash(call.device)
        for name, value in _leaves(_arguments_by_name(call.module, batch)):
            if isinstance(value, Tensor):
                self._record_input(call, name, local(value))
            elif value is None or isinstance(value, bool | int | float):
                call.arguments[name] = value
        call.batch = batch if self.keep_gradients else None
        for index, output in enumerate(outputs):
            if output.requires_grad and not output.is_leaf:
                call.awaits_backward = True
                losses = output.detach() if output.ndim == 2 and _is_last_stage(call.module) else None
                output.register_hook(self._guard(partial(self._reached, call, index, losses)))
                if self.keep_gradients:
                    call.output_nodes[index] = output.grad_fn
        self._open.append(call)

    def _record_input(self, call: ModelCall, name: str, tensor: Tensor) -> None:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_complex()
        if tensor.grad_fn is not None or not is_dense or not tensor.numel():
            return
        if self._batch_bytes + tensor.nbytes <= _MAX_BATCH_BYTES:
            call.arguments[name] = tensor.detach().clone()  # a data loader may reuse its buffer
            call.copied_bytes += tensor.nbytes
            self._batch_bytes += tensor.nbytes
        name = f"{call.name}.{name}".lstrip(".")
        call.inputs[name] = [dtype_name(tensor.dtype), list(tensor.shape)]
        # Each call has its own key, since the host must add them: float32 could not hold their sum.
        call.statistics.add(("batch", name, id(call), "hashes"), sampling.batch_hashes(tensor))
        if sampling.can_sample(tensor):
            call.statistics.add(("batch", name, id(call), "norm"), sampling.squared_norm(tensor))

    def _reached(self, call: ModelCall, index: int, losses: Tensor | None, gradient: Tensor | None) -> None:
        call.awaits_backward = False
        # Megatron's loss is a weighted sum of its tokens' losses.
        if gradient is not None and losses is not None:
            call.statistics.add("token losses", (losses * gradient.detach()).sum().view(1))
        if gradient is not None and index in call.output_nodes:
            call.output_gradients[index] = gradient.detach().clone()

    def _add_model(self, model: nn.Module) -> None:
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
        wrappers = set(list(nesting(model).values())[:-1])
        skipped = (nn.ModuleList, nn.ModuleDict, nn.Identity, private.Dropout)
        depths = {name: name.count(".") for module, name in named.items() if not isinstance(module, skipped)}
        ordered = sorted(depths.values())
        limit = ordered[MAX_MODULES] if len(ordered) > MAX_MODULES else ordered[-1] + 1
        seen = set()
        for module, name in named.items():
            is_recorded = depths.get(name, limit) < limit and name not in seen and module not in wrappers
            self._modules[module] = name, is_recorded and name != prefix.rstrip("."), weakref.ref(model)
            seen.add(name)
        rows = 4 * sum(each.requires_grad for each in model.parameters()) + 2 * min(len(ordered), MAX_MODULES)
        self._choose_width(rows + len(list(nn.Module.buffers(model))))
        self._on_new_model()

    def _choose_width(self, rows: int) -> None:
        self.width = self.width or max(2, min(sampling.MAX_SAMPLES, _SAMPLES_PER_STEP // max(rows, 1) - 3))

    def add_parameters_of(self, optimizer: Any) -> None:
        """Adds what an optimizer holds and no call of this step has shown, as when two share one backward."""
        missing = {id(each): each for group in optimizer.param_groups for each in group["params"]}
        if missing.keys() <= {id(each.tensor) for each in self.parameters()} and self.width:
            return
        self.listed, numbers = None, {key: number for number, key in enumerate(missing)}
        for model, prefix in sorted(self.prefixes.items(), key=lambda item: item[1] not in self.models):
            if missing and [missing.pop(id(each)) for each in model.parameters() if id(each) in missing]:
                self.models[prefix] = model
        self._loose = {f"parameter {numbers[key]} of the optimizer": each for key, each in missing.items()}
        self._choose_width(4 * len(numbers))

    def auxiliary_parameters(self, held: Collection[str]) -> set[str]:
        """Returns those of a teacher or a loss network: in eval mode and not `held`, while others train."""
        modes = {
            prefix + clean_name(f"{path}.{name}".lstrip(".")): module.training
            for prefix, model in self.models.items()
            for path, module in model.named_modules()
            for name in module._parameters
        }
        is_training = any(modes.get(name) for name in held)
        return {name for name, training in modes.items() if is_training and not training and name not in held}

    def parameters(self) -> list[Named]:
        """Returns those of this step's models. Only a model call or a backward can replace them, as FSDP2's do."""
        if self.listed is None:
            self.listed = [
                describe_tensor(prefix + clean_name(name), each)
                for prefix, model in self.models.items()
                for name, each in model.named_parameters()
            ]
            self.listed += [describe_tensor(name, each) for name, each in self._loose.items()]
        return self.listed

    def buffers(self) -> Iterator[Named]:
        for prefix, model in self.models.items():
            for name, each in nn.Module.named_buffers(model):
                if sampling.can_sample(each):
                    yield describe_tensor(prefix + clean_name(name), each)


def _leaves(value: Any, path: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Yields what nested dicts, lists and plain objects hold, under names such as `batch.images.0`."""
    if not depth or callable(value) or isinstance(value, Tensor):
        items = None
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
    else:
        items = vars(value).items() if hasattr(value, "__dict__") else None
    if items is None:
        yield path, value
    for key, each in islice(items or (), 256):
        yield from _leaves(each, f"{path}.{key}".lstrip("."), depth - 1)


def _arguments_by_name(module: nn.Module, batch: Batch) -> dict[str, Any]:
    """Names positional arguments after the signature of the model inside any wrappers."""
    for inner in nesting(module).values():
        forward = inspect.getattr_static(type(inner), "forward")  # TorchScript's is no function
        code = getattr(inspect.unwrap(forward), "__code__", None) if inspect.isfunction(forward) else None
        if code and code.co_argcount > 1:
            names = code.co_varnames[1 : code.co_argcount]
            return {
                names[n] if n < len(names) else f"arg{n}": x for n, x in enumerate(batch.args)
            } | batch.kwargs
    return {f"arg{n}": value for n, value in enumerate(batch.args)} | batch.kwargs


def _main_output(outputs: list[Tensor]) -> Tensor | None:
    """Returns the first floating-point output, skipping a loss if there is more."""
    floats = [each for each in outputs if sampling.can_sample(each)]
    return next((each for each in floats if each.numel() > 1), floats[0] if floats else None)


def _is_last_stage(module: nn.Module) -> bool:
    return any(vars(each).get("post_process") is True for each in nesting(module).values())


def _owner_of(module: nn.Module) -> nn.Module:
    """Returns the outermost module whose method is calling this one, such as a LightningModule's `training_step`."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(owner, nn.Module) and any(each is module for each in owner.modules()):
            module = owner
    return module


def _rng_hash(device: torch.device) -> int:
    """Returns a hash of the state of every global RNG. Reading a card's does not wait for it."""
    states = [
        torch.get_rng_state(),
        *([] if device.type == "cpu" else [backend(device).get_rng_state(device)]),
    ]
    tracker = private.megatron_rng_tracker()
    states += [
        each for each in (tracker.get_states() if tracker else {}).values() if isinstance(each, Tensor)
    ]
    numpy: Any = np.random.get_state()
    content = [*(state.numpy().tobytes() for state in states), numpy[1].tobytes()]
    return zlib.crc32(b"".join(content) + repr([numpy[2], hash(random.getstate()[1])]).encode())
