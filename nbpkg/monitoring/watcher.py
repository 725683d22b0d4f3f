"""The hooks that follow a training job: module calls, backward, loss scalers and optimizer steps."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import astuple
from functools import wraps
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbpkg.errors import Error, describe
from nbpkg.monitoring.calls import CallRecorder
from nbpkg.monitoring.checks import run_check
from nbpkg.monitoring.parameters import megatron_parts
from nbpkg.monitoring.step_recorder import StepRecorder
from nbpkg.runtime import private
from nbpkg.runtime.dispatch import tensors_in


class Watcher:
    """Installs global hooks until `close`. An error in one of them ends the watching, and never reaches the job."""

    def __init__(self, folder: Path, at: Sequence[int], checks: Sequence[str]) -> None:
        self._folder, self._at, self._checks = folder, sorted(at), checks
        self._patches = ExitStack()
        self._patched: set[type] = set()
        self._reset()
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        self._patches.callback(_remove_filter, warnings.filters[0])
        self._handles = [
            register_module_forward_pre_hook(self._guard(lambda *args: self._calls.before_forward(*args))),
            register_module_forward_hook(
                self._guard(lambda *args: self._calls.after_forward(*args)),
                with_kwargs=True,
                always_call=True,
            ),
            register_optimizer_step_pre_hook(self._guard(self._before_step)),
            register_optimizer_step_post_hook(self._guard(self._after_step)),
        ]
        self._patch(torch.autograd, "backward", self._around_backward)

    def _reset(self) -> None:
        self._process, self._is_active = os.getpid(), True
        self._calls = CallRecorder(self._guard, self._on_new_model)
        self._steps = StepRecorder(self._folder, self._calls, self._at)
        self._calls.keep_gradients = 0 in self._at
        self._stepping: list[Any] = []  # the optimizers whose `step` is running, outermost first
        self._is_written = self._in_closure = False

    def _guard(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_active:
                return None
            if self._process != os.getpid():  # a forked rank or data loader worker has its own record
                self._reset()
            try:
                return hook(*args)
            except Exception as error:
                self._stop(error)
                return None

        return guarded

    def _stop(self, error: Exception) -> None:
        self._is_active = False
        with suppress(Exception):
            print(
                f"nbpkg: stopped watching at step {self._steps.step}, and the job goes on: {describe(error)}",
                file=sys.stderr,
            )
            if not isinstance(error, OSError):  # after which the file may end in a part of a frame
                self._steps.write({"step": None, "ending": f"watching stopped: {describe(error)[:300]}"}, {})
        self._calls.start_step()

    def close(self, error: BaseException | None = None) -> None:
        """Writes the end of the record, and removes the hooks."""
        self._guard(self._steps.close)(
            "finished" if error is None else f"the job raised {type(error).__name__}"
        )
        self._is_active = False
        for handle in self._handles:
            handle.remove()
        self._patches.close()

    def _patch(self, owner: Any, name: str, around: Callable[..., Iterator[None]]) -> None:
        """Runs a generator up to its `yield` before each call of a function, and the rest of it afterwards."""
        original = getattr(owner, name)

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            steps: Any = around(*args, **kwargs)
            self._guard(next)(steps, None)
            result = original(*args, **kwargs)
            self._guard(next)(steps, None)
            return result

        self._patches.enter_context(mock.patch.object(owner, name, patched))

    def _on_new_model(self) -> None:
        """Opens the file, and hooks the loss scalers and Megatron's optimizers that the job has imported by now."""
        self._steps.open()
        megatron = getattr(sys.modules.get("megatron.core.optimizer.optimizer"), "MegatronOptimizer", None)
        methods: dict[Any, dict[str, Any]] = {
            torch.amp.GradScaler: {"scale": self._around_scale, "step": self._around_scaler_step},
            megatron: {
                "scale_loss": self._around_megatron_scale,
                "prepare_grads": self._around_prepare_grads,
                "step": self._around_megatron_step,
            },
        }
        for base, arounds in methods.items():
            for cls in set(_subclasses(base)) - self._patched if base else ():
                self._patched.add(cls)
                for name in arounds.keys() & vars(cls).keys():
                    self._patch(cls, name, arounds[name])

    def _around_backward(self, tensors: Any = None, *_: Any, **__: Any) -> Iterator[None]:
        is_outermost = private.backward_task() == -1  # a reentrant checkpoint calls it too
        yield
        if is_outermost and not private.is_traced():
            if not self._in_closure:
                self._stepping, self._is_written = [], False  # in case the last `step` raised
            self._steps.after_backward([each for each in tensors_in(tensors) if each.numel() == 1])

    def _around_scale(self, scaler: Any, *_: Any, **__: Any) -> Iterator[None]:
        yield
        if scaler.is_enabled():
            self._steps.scale = private.loss_scale(scaler).detach().reshape(1).clone()

    def _around_scaler_step(self, _: Any, optimizer: Any, *__: Any, **___: Any) -> Iterator[None]:
        step = self._steps.step
        yield
        if self._steps.step == step:
            self._calls.models.add_parameters_of(optimizer)
            self._skip([optimizer])

    def _around_megatron_scale(self, optimizer: Any, *_: Any, **__: Any) -> Iterator[None]:
        yield
        if optimizer.config.fp16:
            self._steps.scale = optimizer.get_loss_scale().detach().reshape(1).clone()

    def _around_prepare_grads(self, *_: Any) -> Iterator[None]:
        yield  # which unscales the gradients, and copies them to the optimizer's parameters
        self._steps.after_backward([], is_scaled=False)

    def _around_megatron_step(self, optimizer: Any, *_: Any, **__: Any) -> Iterator[None]:
        if self._stepping or not self._calls.models.in_step:
            yield
            return
        self._run_checks(optimizer)
        self._stepping = [optimizer]
        self._steps.before_megatron_step(optimizer)
        yield
        self._stepping = []
        if self._is_written:
            self._end_step()
        else:
            self._skip([part.optimizer for part in megatron_parts(optimizer)])
        self._steps.megatron_optimizer = None

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._stepping.append(optimizer)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if len(self._stepping) > 1 or not callable(closure):
            self._before_update(optimizer)
            return None

        def watched_closure() -> Any:  # Lightning runs forward and backward inside the optimizer's step
            self._in_closure = True
            try:
                loss = closure()
            finally:
                self._in_closure = False
            if not self._is_written:
                self._guard(self._before_update)(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    def _before_update(self, optimizer: Any) -> None:
        megatron = self._steps.megatron_optimizer
        if self._stepping.count(optimizer) > 1:  # a subclass's step calls its base's
            return
        if private.backward_task() != -1:
            raise Error("An optimizer that steps inside backward cannot be watched.")
        if not self._is_written:
            if not megatron:
                self._calls.models.add_parameters_of(optimizer)
                self._run_checks(optimizer)
            parts = [part.optimizer for part in megatron_parts(megatron)] if megatron else [optimizer]
            self._steps.before_update(parts)
            self._is_written = True
        elif not megatron:  # one optimizer inside another, as in ZeroRedundancyOptimizer
            self._steps.update.leave_unchecked()
            return
        self._steps.sample_state(optimizer)

    def _after_step(self, *_: Any) -> None:
        del self._stepping[-1:]
        if not self._stepping and self._is_written:
            self._end_step()
        elif self._stepping == [self._steps.megatron_optimizer]:  # which may repack its main parameters next
            self._steps.update.sample_after(self._calls.models.width)

    def _skip(self, optimizers: list[Any]) -> None:
        self._run_checks(optimizers[0])
        self._steps.before_update(optimizers, skipped=True)
        self._end_step()

    def _end_step(self) -> None:
        self._steps.after_update()
        self._is_written, self._calls.keep_gradients = False, self._steps.step in self._at

    def _run_checks(self, optimizer: Any) -> None:
        if not self._calls.keep_gradients:
            return
        step, rank = self._steps.step, self._steps.rank
        calls, _ = self._calls.finish_step()
        self._calls.keep_gradients = self._is_active = False
        try:
            for check in self._checks:
                path = self._folder / f"step{step}" / f"{check}{f'-rank{rank}' * bool(rank)}.json"
                finding = run_check(
                    check, calls, list(self._calls.models.in_step.values()), optimizer, path, step
                )
                self._steps.findings.append(list(astuple(finding)))
        finally:
            self._is_active = True


def _remove_filter(added: Any) -> None:
    """Unlike `catch_warnings`, this keeps the filters that the job has added since."""
    warnings.filters = [each for each in warnings.filters if each != added]


def _subclasses(cls: Any) -> Iterator[type]:
    yield cls
    for each in cls.__subclasses__():
        yield from _subclasses(each)
