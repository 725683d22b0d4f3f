"""Meters, which measure the time or memory of each labelled span of a step."""

import os
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import distributed
from torch.autograd import profiler

from nbpkg.errors import Error
from nbpkg.runtime import private
from nbpkg.runtime.devices import backend, original_profiler_activities, synchronize
from nbpkg.runtime.garbage import collection_paused
from nbpkg.runtime.ranks import is_distributed


class Meter:
    """Tracks the label of the running span. Subclasses measure each span."""

    label: Hashable = None

    def mark(self, label: Hashable) -> None:
        """Ends the running span and starts one with this label. Spans labelled None are not counted."""
        self.label = label

    def running(self) -> AbstractContextManager[None]:
        """Returns the scope in which all the spans run."""
        return nullcontext()


class Meters(Meter):
    """Several meters on one step."""

    def __init__(self, *meters: Meter) -> None:
        self._meters = meters

    def mark(self, label: Hashable) -> None:
        self.label = label
        for meter in self._meters:
            meter.mark(label)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for meter in self._meters:
                stack.enter_context(meter.running())
            yield


class Stopwatch(Meter):
    """Milliseconds by label. It synchronizes at each mark, so queued work counts in the span that queued it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.ms: dict[Any, float] = defaultdict(float)
        self._since = 0.0

    def mark(self, label: Hashable) -> None:
        synchronize(self.device)
        now = time.perf_counter()
        if self.label is not None:
            self.ms[self.label] += (now - self._since) * 1e3
        self.label, self._since = label, now

    def running(self) -> AbstractContextManager[None]:
        return collection_paused()  # a collection would be charged to whichever span it fell in


@dataclass
class Span:
    """Bytes allocated at the end of a span and at its peak, relative to its start."""

    label: Hashable
    net: int = 0
    peak: int = 0


def peak_of(spans: list[Span]) -> int:
    """Returns the peak memory of these spans, run one after another."""
    held = peak = 0
    for span in spans:
        peak = max(peak, held + span.peak)
        held += span.net
    return peak


class MemoryMeter(Meter):
    """Reads a card's allocator counters."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.spans: list[Span] = []
        self._start = 0

    def mark(self, label: Hashable) -> None:
        card = backend(self.device)
        synchronize(self.device)  # also initializes the card, which resetting its peak requires
        held = card.memory_allocated(self.device)
        if self.label is not None:
            peak = card.max_memory_allocated(self.device)
            self.spans.append(Span(self.label, held - self._start, peak - self._start))
        card.reset_peak_memory_stats(self.device)
        self.label, self._start = label, held


class _HostMemoryMeter(MemoryMeter):
    """Uses torch's profiler, to which the CPU allocator reports every allocation."""

    _MARK = "nbpkg.mark"

    def mark(self, label: Hashable) -> None:
        self.label = label
        self.spans.append(Span(label))
        with profiler.record_function(self._MARK):
            pass

    @contextmanager
    def running(self) -> Iterator[None]:
        with quiet_profiler(), original_profiler_activities(), delayed_gloo_waits():
            private.start_recording_memory()
            try:
                yield
            finally:
                events = private.stop_recording_memory()
        if self.spans and not any(event.name() == "[memory]" for event in events):
            raise Error(
                f"The profiler of torch {torch.__version__} reports no allocations, so memory is unknown."
            )
        spans, span = iter(self.spans), Span(None)
        for event in sorted(events, key=lambda event: event.start_ns()):
            if event.name() == self._MARK:
                span = next(spans)
            elif event.name() == "[memory]" and event.device_type() == torch.autograd.DeviceType.CPU:
                span.net += event.nbytes()
                span.peak = max(span.peak, span.net)
        self.spans = [span for span in self.spans if span.label is not None]


def delayed_gloo_waits() -> AbstractContextManager[Any]:
    """Lets gloo's threads drop their tensors first. The profiler would miss one that they freed last."""
    if not is_distributed():
        return nullcontext()
    wait = distributed.Work.wait

    def wait_longer(*args: Any, **kwargs: Any) -> Any:
        done = wait(*args, **kwargs)
        time.sleep(0.005)
        return done

    return mock.patch.object(distributed.Work, "wait", wait_longer)


def memory_meter(device: torch.device) -> MemoryMeter:
    return _HostMemoryMeter(device) if device.type == "cpu" else MemoryMeter(device)


@contextmanager
def quiet_profiler() -> Iterator[None]:
    """Makes sure that torch's profiler is free, and drops what its C++ side logs to standard error."""
    if private.is_profiling():
        raise Error("torch's profiler is already running, and only one can. Call nbpkg outside it.")
    with open(os.devnull, "w") as nowhere, os.fdopen(os.dup(2), "w") as real:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
