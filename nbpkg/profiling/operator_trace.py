"""Lists the operators that each block runs, using the device's own profiler."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch.profiler.profiler import profile  # `transfer_to_npu` replaces `torch.profiler.profile`

from nbpkg.errors import Error
from nbpkg.extraction.blocks import Blocks
from nbpkg.profiling.columns import OperatorRow
from nbpkg.profiling.kernel_details import read_kernels
from nbpkg.profiling.operators import summed
from nbpkg.runtime.devices import npu_profiler, original_profiler_activities, synchronize
from nbpkg.runtime.meters import Meter, quiet_profiler
from nbpkg.step.step import Step

_MARK = "nbpkg.mark"


def operator_rows(step: Step, blocks: Blocks) -> list[OperatorRow]:
    tracer = (_NpuTracer if step.device.type == "npu" else _Tracer)(step.device)
    step.run(blocks.chain, tracer)
    calls, marks = tracer.calls, tracer.calls.operator == _MARK
    if marks.sum() != len(tracer.labels):
        raise Error(
            f"The profiler recorded {marks.sum()} of {len(tracer.labels)} block boundaries, "
            "so operators cannot be assigned to blocks."
        )
    names = {part.label: part.block for part in blocks.parts}
    spans = pd.DataFrame([(names[at[0]], at[1]) if at else (None, None) for at in [None, *tracer.labels]])
    calls[["block", "direction"]] = spans.iloc[marks.cumsum()].to_numpy()
    return summed(calls[~marks & calls.block.notna() & (calls.time_ms > 0)]).to_dict("records")


class _Tracer(Meter):
    """Emits a marker in the trace at each mark. `calls` has the markers and the operators, in order."""

    calls: pd.DataFrame

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.labels: list[Any] = []

    def mark(self, label: Any) -> None:
        self.labels.append(label)
        self._emit_marker()

    def _emit_marker(self) -> None:
        with torch.profiler.record_function(_MARK):
            pass

    @contextmanager
    def running(self) -> Iterator[None]:
        with quiet_profiler(), original_profiler_activities(), profile(record_shapes=True) as profiler:
            yield
            synchronize(self.device)
        events = [
            event for event in profiler.events() or [] if event.device_type == torch.autograd.DeviceType.CPU
        ]
        self_time = "self_cpu_time_total" if self.device.type == "cpu" else "self_device_time_total"
        rows = [
            (
                event.name,
                ";".join(",".join(map(str, shape)) for shape in event.input_shapes if shape),
                getattr(event, self_time) / 1e3,
            )
            for event in sorted(events, key=lambda event: event.time_range.start)
            if not event.name.startswith("autograd::engine")
        ]
        self.calls = pd.DataFrame(rows, columns=["operator", "shapes", "time_ms"])


class _NpuTracer(_Tracer):
    """Marks with a kernel that no model uses, since an NPU's trace lists only kernels, on the device's clock."""

    def _emit_marker(self) -> None:
        synchronize(self.device)
        torch.acosh(self._one)
        synchronize(self.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._one = torch.ones(1).to(self.device)
        with tempfile.TemporaryDirectory() as folder:
            with npu_profiler(folder):
                yield
            files = list(Path(folder).glob("*_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv"))
            if not files:
                raise Error("torch_npu.profiler wrote no kernel_details.csv. Is CANN's msprof on the PATH?")
            self.calls = read_kernels(files[0]).sort_values("start", kind="stable", ignore_index=True)
        self.calls["operator"] = self.calls.operator.mask(self.calls.operator.str.lower() == "acosh", _MARK)
