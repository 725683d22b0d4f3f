"""`nbpkg.precision`. docs/precision.md explains the method."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nbpkg.errors import Error, describe
from nbpkg.numerics.modes import Choices, in_float64, without_randomness
from nbpkg.numerics.result import Precision
from nbpkg.numerics.taps import Place, tapped_step
from nbpkg.results.provenance import provenance
from nbpkg.runtime import devices
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.randomness import seed_everything
from nbpkg.stepping.batch import Batch, read_batch
from nbpkg.stepping.loan import borrowed
from nbpkg.stepping.loss import Loss, Objective
from nbpkg.stepping.tensors import tensors_of
from nbpkg.stepping.wrappers import as_module

_MARGIN = 4
_ACCUMULATION = 2**-19  # long sums in float32 lose more than one rounding


def precision(
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    reference: nn.Module | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    loss: Loss | None = None,
) -> Precision:
    """Checks each module's forward and backward against float64 on the CPU, on the same inputs and gradients.

    Args:
        model: It is left as it was found. Dropout is off during the check.
        inputs: Its keyword arguments.
        reference: A model to trust instead, with the same weights and module names. It is run in float64.
        device: The device under test. By default `NBPKG_DEVICE`, else npu, cuda or cpu.
        dtype: The dtype under test. By default, the model's own.
        loss: From the model's output to one number, as in `extract`.
    """
    model = as_module(model)
    trusted = model if reference is None else as_module(reference)
    chosen = devices.choose_device(device)
    cast = None if dtype is None else devices.choose_dtype(dtype, chosen)
    batch, loss = read_batch(inputs, model, loss), Objective(loss)
    with _blaming("The model"), borrowed(model, chosen, cast, whole=True, keep_weights=False):
        dtypes = {name: each.dtype for name, each in tensors_of(model).items() if each.is_floating_point()}
        coarsest = cast or max(dtypes.values() or [torch.float32], key=lambda each: torch.finfo(each).eps)
        run = _Run(devices.choose_dtype(coarsest, chosen), loss)
        run.record(model, batch.placed(chosen, cast), chosen)
    for shaken in (False, True):
        with (
            _blaming("On the CPU in float64, the reference"),
            borrowed(trusted, CPU, torch.float64, whole=True),
        ):
            run.follow(trusted, batch.placed(CPU, cast).placed(CPU, torch.float64), dtypes, shaken)
    meta = provenance(chosen, 0) | {"model": type(model).__name__, "dtype": devices.dtype_name(run.dtype)}
    return Precision._from_rows(run.rows(), meta | {"reference": type(trusted).__name__})


@contextmanager
def _blaming(who: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Error):
            raise
        raise Error(f"{who} fails on these inputs, with {describe(error)}") from error


@dataclass
class _Run:
    dtype: torch.dtype
    loss: Loss
    tested: dict[Place, Tensor] = field(default_factory=dict)
    exact: dict[Place, Tensor] = field(default_factory=dict)
    moved: dict[Place, float] = field(default_factory=dict)  # how far a rounding of its inputs moves each
    row_sums: set[tuple[str, str]] = field(default_factory=set)  # parameters whose gradient adds up rows
    choices: Choices = field(default_factory=Choices)

    @property
    def unit(self) -> float:
        return torch.finfo(self.dtype).eps / 2 + _ACCUMULATION

    def record(self, model: nn.Module, inputs: Batch, device: torch.device) -> None:
        def keep(place: Place, value: Tensor) -> Tensor:
            self.tested[place] = value.detach().to(CPU, copy=True)
            return value

        for path, module in model.named_modules():
            own = module.named_parameters(recurse=False)
            self.row_sums |= {
                (path, name) for name, p in own if p.ndim == 1 or isinstance(module, nn.Embedding)
            }
        without_randomness(model)
        seed_everything(0, device)
        with self.choices:
            tapped_step(model, inputs, self.loss, keep)

    def follow(self, model: nn.Module, inputs: Batch, dtypes: dict[str, torch.dtype], shaken: bool) -> None:
        """Runs the reference, and at each edge goes on with the tested run's value, so errors do not travel."""
        noise = torch.Generator().manual_seed(0)

        def given(value: Tensor) -> Tensor:
            if not value.is_floating_point():
                return value
            wide = value.double()
            return (
                wide * torch.empty_like(wide).uniform_(1 - self.unit, 1 + self.unit, generator=noise)
                if shaken
                else wide
            )

        def visit(place: Place, value: Tensor) -> Tensor:
            if place not in self.tested:
                return value
            if value.is_floating_point() and not shaken:
                self.exact[place] = value.detach().clone()
            elif place in self.exact:
                self.moved[place] = self._distance(value.detach(), self.exact[place])[0]
            return given(self.tested[place])

        for name, tensor in tensors_of(model).items():  # rounding the weights is not the device's fault
            if tensor.is_floating_point():
                tensor.data = given(tensor.data.to(dtypes.get(name, self.dtype)))
        without_randomness(model)
        seed_everything(0, CPU)
        with in_float64(), Choices(self.choices, 2 * _MARGIN * self.unit):
            tapped_step(model, inputs, self.loss, visit)

    def _distance(self, value: Tensor, exact: Tensor) -> tuple[float, float]:
        """And the exact value's size. Masks, which hold their dtype's lowest number, are left out."""
        lowest, value = torch.finfo(self.dtype).min / 2, value.double()
        skipped = ((value <= lowest) & (exact <= lowest)) | ~(value.isfinite() | exact.isfinite())
        gap, size = (float(each.masked_fill(skipped, 0).norm()) for each in (value - exact, exact))
        return math.inf if math.isnan(gap) else gap, size

    def _allowed(self, place: Place, size: float, largest: float, incoming: Tensor | None) -> float:
        """`largest` is the typical element of the module's largest tensor in this direction."""
        count, info = self.tested[place].numel(), torch.finfo(self.dtype)
        noise = (info.smallest_normal * info.eps + _ACCUMULATION * largest) * math.sqrt(count)
        allowed = _MARGIN * (self.unit * size + self.moved.get(place, 0)) + noise
        if (place.module, place.tensor) in self.row_sums and incoming is not None and incoming.ndim:
            # torch's own kernels add these rows in the dtype, and so round each partial sum.
            rows = incoming.double().nan_to_num(0, 0, 0).reshape(-1, incoming.shape[-1])
            allowed += 2 * self.unit * max(size * math.sqrt(len(rows)), float(rows.cumsum(0).norm()))
        return allowed * (3 if count == 1 else 1)  # a lone number's error does not average out

    def rows(self) -> list[dict[str, Any]]:
        """One for each tensor, in the order of the tested run."""
        found = {
            at: self._distance(value, self.exact[at]) for at, value in self.tested.items() if at in self.exact
        }
        if not any(place.tensor == "output" for place in found):
            raise Error("The reference and the model have no module with the same name and output shape.")
        largest: dict[tuple[str, str], float] = defaultdict(float)
        for place, (_, size) in found.items():
            typical = size / math.sqrt(self.tested[place].numel() or 1) if size < math.inf else 0
            largest[place[:2]] = max(largest[place[:2]], typical)
        incoming = {at.tensor: value for at, value in self.tested.items() if at.direction == "backward"}
        rows, spoiled = [], False
        for place, (gap, size) in found.items():
            allowed = self._allowed(
                place, size, largest[place[:2]], incoming.get(f"output of {place.module}")
            )
            status = "pass" if gap <= allowed and gap < math.inf else "fail"
            if not (self.tested[place] < math.inf).all():
                inherited = spoiled and not (self.exact[place] < math.inf).all()
                status, spoiled = "unchecked" if inherited else "nan", True
            scale = size if 0 < size < math.inf else 1
            rows.append(
                place._asdict() | {"error": gap / scale, "allowed": allowed / scale, "status": status}
            )
        return rows
