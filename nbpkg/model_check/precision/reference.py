"""The float64 reference: the trusted model on the CPU, fed the recorded values at each module boundary."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from nbpkg.model_check.precision.difference import MASKED, cast_keeping_masks, dense_real, rounding_error
from nbpkg.model_check.precision.hooks import OUTSIDE, Site
from nbpkg.model_check.precision.parts import ancestors
from nbpkg.model_check.precision.recording import Comparer, Differences, Recording, Substitute
from nbpkg.model_check.precision.rule import Outcome, Reference, RoundedBuffer, fails_on_any_rank
from nbpkg.model_check.precision.runs import CheckedStep, run_hooked
from nbpkg.model_check.precision.upcasting import Float64Functions, LazyFloat64, ReferenceMode, Source
from nbpkg.results.verdict import Finding, listed
from nbpkg.runtime.float64 import HALVES, float64_by_default, is_inexact, perturb, to_cpu, to_float64
from nbpkg.runtime.private import unobserved
from nbpkg.step.proxies import install, proxy_for
from nbpkg.step.reachable import reachable
from nbpkg.step.tensors import tensors_of


class Float64Reference(Reference):
    """A reference that is empty until `measure` fills it."""

    def __init__(self, step: CheckedStep, recording: Recording) -> None:
        super().__init__()
        self.step, self.recording = step, recording
        self._changed_choices = dict(recording.changed_choices)

    def measure(self) -> None:
        """Runs the model as it is, then perturbed, and once more if the step under test rounded a buffer."""
        self.differences = self._run(lambda site, recorded, own: _float64_copy(recorded))
        for name, tensor in self._buffers().items():
            module, _, short_name = name.rpartition(".")
            dtype = self.recording.weight_dtypes.get(name, tensor.dtype)
            if dtype in HALVES and not _holds_small_integers(tensor):
                buffer = RoundedBuffer(short_name, dtype, has_original=tensor.dtype not in HALVES)
                self.rounded_buffers.setdefault(module, buffer)
        self._measure_sensitivity(sign=1)
        if self.rounded_buffers:
            self._measure_buffers()
        for module, (share, score) in self._changed_choices.items():
            self._explain_choices(module, share, score)

    def _explain_choices(self, module: str, share: float, score: float) -> None:
        """Blames a rounded buffer of the module that chooses, or of one next to it, such as a router's bias.

        A buffer that is most of the largest `score` is what makes the scores so coarse, so then a few changes count.
        """
        nearby = [path for path in self.rounded_buffers if module in (path, *ancestors(path)[:1])]
        nearby += [path for path in ancestors(module)[:1] if path in self.rounded_buffers]
        buffer = self.rounded_buffers[nearby[0]] if nearby else None
        values = self._buffers()[f"{nearby[0]}.{buffer.name}".lstrip(".")] if buffer else torch.zeros(1)
        if buffer and (share > 1 / 16 or values.abs().max() > score / 2):
            buffer.changed_choices = share
        elif share > 1 / 16:
            text = f"Rounding decides {share:.0%} of the choices in {module or 'the model'}, whose scores nearly tie."
            self.recording.findings.append(Finding("near_ties", "warning", text, "Compute them in float32."))

    def confirmed(self, judge: Callable[[], list[Outcome]]) -> list[Outcome]:
        """Returns `judge()`. Before a failure is reported, the inputs are perturbed in the other direction too.

        A point where the derivative jumps, such as a maximum's, may lie on that side.
        """
        outcomes = judge()
        if fails_on_any_rank(outcomes) and self.differences:
            self._measure_sensitivity(sign=-1)
            return judge()
        return outcomes

    def _measure_sensitivity(self, sign: int) -> None:
        """Perturbs each module's inputs by up to one rounding, and keeps the furthest that each result moves."""

        def substitute(site: Site, recorded: Tensor, own: Tensor) -> Tensor:
            if self.recording.downcast.get(site) == torch.float16:  # an underflow costs more than a rounding
                recorded = cast_keeping_masks(recorded, torch.float16)
            if site.consumer == OUTSIDE or _holds_small_integers(recorded):
                return _float64_copy(recorded)
            by = sign * rounding_error(self.recording.dtype(site.consumer, site.direction))
            return perturb(to_float64(recorded), by, site.seed)

        for site, perturbed in self._run(substitute, sign).items():
            if exact := self.differences.get(site):
                self.sensitivity[site] = max(self.sensitivity.get(site, 0), exact.distance(perturbed))

    def _measure_buffers(self) -> None:
        """Measures the effect of each rounded buffer, also where it shows only in a later module.

        Rotary angles that are off by a thousandth look correct until another module takes their cosine. So in
        this run, whatever is computed from a buffer without any weight keeps the reference's value.
        """
        modules, recording = dict(self.step.model.named_modules()), self.recording
        origins = {module: module for module in self.rounded_buffers}  # whose buffer has reached each module

        def substitute(site: Site, recorded: Tensor, own: Tensor) -> Tensor:
            weightless = site.module in modules and not modules[site.module]._parameters
            propagates = site.module in self.rounded_buffers or (site.module in origins and weightless)
            if not propagates or site.key in recording.differentiable or not is_inexact(own):
                return _float64_copy(recorded)
            origins.setdefault(site.consumer, origins[site.module])
            return to_float64(own.detach().clone())

        for site, found in self._run(substitute, for_buffers=True).items():
            exact = self.differences.get(site)
            if (
                exact
                and 0 < exact.norm < math.inf
                and exact.finite
                and site.is_boundary
                and not exact.is_integer
            ):
                # A module may also read another's buffer, with no boundary between them.
                buffer = self.rounded_buffers[origins.get(site.module, next(iter(self.rounded_buffers)))]
                buffer.effect = max(buffer.effect, exact.distance(found) / exact.norm)

    def _run(self, substitute: Substitute, sign: int = 0, for_buffers: bool = False) -> Differences:
        """Runs the model in float64. A `sign` perturbs its weights, buffers and kernels in that direction.

        A run `for_buffers` has no backward, and perturbs only the buffers whose original values are unknown.
        """
        comparer = Comparer(self.step.model, self.recording, substitute, ignores_outside=True)
        comparer.shared = comparer.shared if sign or for_buffers else self.recording.weight_dtypes
        mode = ReferenceMode(lambda: self.recording.dtype(comparer.current_module), sign)
        contexts = self._float64_weights(sign, for_buffers), float64_by_default(), Float64Functions(), mode
        replay = self.recording.replay()
        title = "The float64 reference" + ", perturbed" * bool(sign or for_buffers)
        run_hooked(
            self.step, title, comparer, replay, *contexts, convert=_float64_copy, backward=not for_buffers
        )
        if not sign:
            self._changed_choices = replay.changed | self._changed_choices
        if not sign and not for_buffers:
            self.side.dropout, self.side.by_value = comparer.dropout, comparer.by_value
            self.side.rng_calls, self.side.differentiable = replay.rng_calls, comparer.unrecorded
            self.side.weight_dtypes = dict.fromkeys(tensors_of(self.step.model), torch.float64)
        if mode.in_float32:
            text = f"The reference ran {listed(sorted(mode.in_float32))} in float32, for lack of a float64 kernel."
            self.recording.findings.append(Finding("reference_in_float32", "note", text))
        return comparer.differences()

    def _buffers(self) -> dict[str, Tensor]:
        """Returns the user's floating tensors that are not weights, as they were before any cast of ours."""
        return {
            name: self.step.session.original(tensor)
            for name, tensor in tensors_of(self.step.model).items()
            if is_inexact(tensor) and not isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        }

    @contextmanager
    def _float64_weights(self, sign: int, for_buffers: bool) -> Iterator[None]:
        """Gives the model and the loss float64 tensors on the CPU. `run_hooked` restores them."""
        session = self.step.session
        with unobserved():
            proxies, holders = dict(self._proxies(sign, for_buffers)), reachable(session.roots).objects
            called = nn.ModuleList(each for each in holders if isinstance(each, nn.Module))
            for tensor in tensors_of(called).values():
                if id(tensor) not in proxies:  # it belongs to the loss, or to a network that the loss calls
                    proxies[id(tensor)] = _proxy(tensor, _float64_copy(tensor.detach()))
            for leaf in session.leaves:
                if id(leaf) not in proxies:  # a loss closes over it, so it keeps its dtype
                    leaf.requires_grad_(False)
            install(proxies, holders)
        yield

    def _proxies(self, sign: int, for_buffers: bool) -> Iterator[tuple[int, Tensor]]:
        """Yields the id of each of the model's tensors, with its float64 proxy.

        Weights are rounded as those under test were, since they are trained that way. Buffers are not.
        """
        buffers, recording = self._buffers(), self.recording
        for name, tensor in tensors_of(self.step.model).items():
            source = buffers.get(name, tensor).detach()
            if name in buffers:
                dtype, direction = source.dtype, 1 if for_buffers and source.dtype in HALVES else sign
                by = 0.0 if _holds_small_integers(source) else direction * rounding_error(dtype)
            else:
                dtype = recording.weight_dtypes.get(name, source.dtype)
                by = sign * rounding_error(recording.dtype(name.rpartition(".")[0]))
            upcast = partial(_rounded_and_perturbed, dtype, by, zlib.crc32(name.encode()))
            is_matrix = source.ndim > 1 and source.is_floating_point() and source.layout == torch.strided
            data = LazyFloat64(Source(source, upcast)) if is_matrix else upcast(source).clone()
            proxy = _proxy(tensor, data)
            if name in recording.weight_dtypes and is_inexact(proxy):
                proxy.requires_grad_(name in recording.trained)
            yield id(tensor), proxy


def _proxy(tensor: Tensor, data: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter) and not issubclass(type(tensor), nn.Parameter):
        return nn.Parameter(data, tensor.requires_grad)  # its own type belongs to its device
    return proxy_for(tensor, data)


def _float64_copy(tensor: Tensor) -> Tensor:
    return to_float64(tensor).clone()


def _rounded_and_perturbed(dtype: torch.dtype, by: float, seed: int, tensor: Tensor) -> Tensor:
    return perturb(to_float64(to_cpu(tensor).to(dtype)), by, seed)


def _holds_small_integers(tensor: Tensor) -> bool:
    """Returns whether a tensor is like a mask or a count, which no cast changes."""
    if not is_inexact(tensor):
        return True
    values, largest = dense_real(tensor).flatten(), 2 / torch.finfo(tensor.dtype).eps
    for piece in (values[:16], values):  # the first few settle nearly every case
        piece = piece.cpu().float()
        if not (((piece.abs() <= largest) & (piece == piece.round())) | (piece <= MASKED)).all():
            return False
    return True
