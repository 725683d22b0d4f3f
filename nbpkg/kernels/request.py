"""What `sweep` was asked to check, and how."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch

from nbpkg.errors import Error, check_count, suggest
from nbpkg.kernels.cases import Case
from nbpkg.kernels.checking.check import Checker
from nbpkg.kernels.checking.isolation import Worker
from nbpkg.kernels.checking.other_rules import RULES
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.kernel import Function, Kernel, default_backend
from nbpkg.runtime.devices import choose_device
from nbpkg.runtime.randomness import save_random_state

BUILT_IN = {
    "group_points": "group_points.record",
    "three_interpolate": "three_interpolate",
    "scatter_max": "scatter_max",
    "multi_scale_deformable_attn": "multi_scale_deformable_attn",
    "rms_norm": "rms_norm",
    "swiglu": "swiglu",
    "rotary": "rotary",
    "attention": "attention",
    "cross_entropy": "cross_entropy",
}


def find_kernel(kernel: str | Kernel) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if not isinstance(kernel, str) or kernel not in BUILT_IN:
        raise Error(f"{kernel!r} is neither a Kernel nor a built-in one. {suggest(kernel, BUILT_IN)}")
    return pkgutil.resolve_name(f"nbpkg.kernels.ops.{BUILT_IN[kernel]}:KERNEL")


def _choose_backend(kernel: Kernel, name: str | None, device: torch.device) -> str:
    if not kernel.backends:
        raise Error(f"Kernel {kernel.name!r} has no back ends. Pass a function as `implementation`.")
    backend = default_backend(kernel.backends, device) if name is None else str(name)
    if backend not in kernel.backends:
        raise Error(f"{kernel.name} has no back end {backend!r}. {suggest(backend, kernel.backends)}")
    return backend


def check_settings(seed: int, accumulate: str, timeout: float) -> None:
    check_count("seed", seed, least=0)
    if accumulate not in ("float32", "input"):
        raise Error(f"`accumulate` cannot be {accumulate!r}. {suggest(accumulate, ['float32', 'input'])}")
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
        raise Error(f"`timeout` must be a positive number of seconds. Got {timeout!r}.")


@dataclass
class SweepRequest:
    """The validated arguments of `sweep`, apart from its grid. A Sweep keeps them, to replay a case."""

    checker: Checker
    backend: str | None  # None if the implementation was given as a function
    timeout: float | None  # None unless isolated

    @classmethod
    def of(
        cls,
        kernel: str | Kernel,
        implementation: str | Function | None,
        device: str | torch.device | None,
        *,
        seed: int,
        accumulate: str,
        rules: Sequence[str] = (),
        deterministic: bool = False,
        isolate: bool = False,
        timeout: float = 300,
    ) -> "SweepRequest":
        built_in = isinstance(kernel, str)
        kernel, device = find_kernel(kernel), choose_device(device)
        check_settings(seed, accumulate, timeout)
        rules = [rules] if isinstance(rules, str) else list(rules)
        if unknown := [rule for rule in rules if rule not in RULES]:
            raise Error(f"There is no rule {unknown[0]!r}. {suggest(unknown[0], RULES)}")
        backend = None
        if not callable(implementation):
            backend = _choose_backend(kernel, implementation, device)
            implementation = kernel.backends[backend]
        checker = Checker(
            kernel, implementation, device, int(seed), accumulate, rules, bool(deterministic), built_in
        )
        return cls(checker, backend, timeout if isolate else None)

    @contextmanager
    def checking(self) -> Iterator[Callable[[Case], Row]]:
        """Yields the function that checks a case, and afterwards puts the random generators back."""
        with ExitStack() as stack:
            stack.callback(save_random_state(self.checker.device))
            if self.timeout is None:
                yield self.checker.check
            else:
                with closing(Worker(self.checker, self.timeout)) as worker:
                    yield worker.check
