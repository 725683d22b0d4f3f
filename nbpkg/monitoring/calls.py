"""Records each training call's batch, outputs and gradients."""

import inspect
import random
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbpkg.monitoring import sampling
from nbpkg.monitoring.models import MAX_MODULES, Models
from nbpkg.monitoring.parameters import megatron_ranks
from nbpkg.monitoring.run_file import Key
from nbpkg.monitoring.sampling import Pending
from nbpkg.runtime import private
from nbpkg.runtime.devices import active_autocast, backend
from nbpkg.runtime.dispatch import tensors_in
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.step.batch import Batch
from nbpkg.step.tensors import device_of, local
from nbpkg.step.wrappers import name_of, nesting

_MAX_ELEMENTS = 2**24  # of the outputs of one call, unless those of the layers alone have more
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
    numel: Counter[Key] = field(default_factory=Counter)  # in the order of their computation
    numel_by_level: Counter[int] = field(default_factory=Counter)
    awaits_backward: bool = False
    # These three are only for a step that will be checked.
    batch: Batch | None = None
    output_nodes: dict[int, Any] = field(default_factory=dict)
    output_gradients: dict[int, Tensor] = field(default_factory=dict)


class CallRecorder:
    """The bodies of the global module hooks. `guard` wraps a hook, so that its errors cannot reach the job."""

    def __init__(self, guard: Callable[..., Any], on_new_model: Callable[[], None]) -> None:
        self.models = Models()
        self.keep_gradients = False
        self._deepest = MAX_MODULES  # the level down to which outputs are recorded
        self._calls: list[ModelCall] = []
        self._guard, self._on_new_model = guard, on_new_model
        self._outermost: nn.Module | None = None
        self._thread = 0
        self._call: ModelCall | None = None
        self.start_step()

    def start_step(self) -> None:
        for sizes in (call.numel_by_level for call in self._calls):
            while self._deepest and sum(sizes[level] for level in range(self._deepest + 1)) > _MAX_ELEMENTS:
                self._deepest -= 1
        self.called: set[str] = set()
        self.models.start_step()
        self._calls = []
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
        models = self.models
        if module not in models.modules and next(module.parameters(), None) is not None:
            models.add(module)
            self._on_new_model()
        if module in models.modules:
            name, _, model = models.modules[module]
            models.in_step[models.prefixes[model()]] = model()
            device = device_of(module)
        elif models.in_step and "Loss" in type(module).__name__:  # its target is part of the batch
            name, device = type(module).__name__, device_of(next(iter(models.in_step.values())))
        else:
            return
        self._collect(_MAX_OPEN_CALLS)
        models.list_parameters_again()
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
        name, level, _ = self.models.modules.get(module) or (call.name, None, None)
        self.called.add(name)
        is_recorded = level is not None and level <= self._deepest
        if (is_recorded or module is call.module) and not private.is_traced():
            outputs = tensors_in(rest[1])
            if (output := _main_output(outputs)) is not None and module in self.models.modules:
                label = (name or name_of(module)) + megatron_ranks("tp", "pp")
                call.numel_by_level[level or 0] += output.numel()
                self._record(call, "forward", label, output)
                if output.requires_grad and not output.is_leaf:
                    output.register_hook(self._guard(partial(self._record, call, "backward", label)))
            if module is call.module:
                self._finish_call(call, Batch(args, rest[0]), outputs)

    def _record(self, call: ModelCall, kind: str, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and sampling.can_sample(tensor) and not private.is_traced():
            key, tensor = Key(kind, name, 0, dtype_name(tensor.dtype)), local(tensor).detach()
            call.numel[key] += tensor.numel()
            call.statistics.add((key, "norm"), sampling.squared_norm(tensor))
            call.statistics.add((key, "samples"), sampling.sample(tensor, self.models.width))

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
            call.statistics.add(("batch", name, id(call), "norm"), sampling.squared_norm(tensor.detach()))

    def _reached(self, call: ModelCall, index: int, losses: Tensor | None, gradient: Tensor | None) -> None:
        call.awaits_backward = False
        # Megatron's loss is a weighted sum of its tokens' losses.
        if gradient is not None and losses is not None:
            call.statistics.add("token losses", (losses * gradient.detach()).sum().view(1))
        if gradient is not None and index in call.output_nodes:
            call.output_gradients[index] = gradient.detach().clone()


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
