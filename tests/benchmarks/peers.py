"""The independent measurements that benchmarks and tests hold nbpkg against."""

import gc
import itertools
import statistics
import time

import torch

from nbpkg.runtime.meters import delayed_gloo_waits, quiet_profiler


def allocator_peak(model, step):
    """The most that the CPU's allocator held during `step`, by torch.profiler's public events."""
    step()  # fills whatever caches the model keeps
    model.zero_grad()
    with quiet_profiler(), torch.profiler.profile(profile_memory=True) as profiler:
        step()
    model.zero_grad()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def allocator_peak_from_nothing(build, step):
    """Returns what `build` made, and the most that was held in its third step, counted from before it was built."""
    gc.collect()
    with quiet_profiler(), delayed_gloo_waits(), torch.profiler.profile(profile_memory=True) as profiler:
        built = build()
        step(built)
        step(built)
        gc.collect()
        with torch.profiler.record_function("steady"):
            step(built)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == "steady")
    events = [event for event in events if event.name() == "[memory]"]
    held = itertools.accumulate(event.nbytes() for event in events)
    return built, max(size for size, event in zip(held, events, strict=True) if event.start_ns() >= start)


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(calls, rounds=9):
    """Median seconds of each call. They take turns, after one round to warm up."""
    times = [[seconds(call) for call in calls.values()] for _ in range(rounds + 1)][1:]
    return dict(zip(calls, map(statistics.median, zip(*times, strict=True)), strict=True))
