"""`nbpkg.precision` and `nbpkg.record`. docs/accuracy.md explains the method."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path

import torch
from torch import nn

from nbpkg.errors import Error
from nbpkg.model_check.precision import needs
from nbpkg.model_check.precision.determinism import DeterminismCheck
from nbpkg.model_check.precision.difference import coarsest, float_dtypes, rounds_integers
from nbpkg.model_check.precision.fingerprints import check_fingerprints, fingerprints
from nbpkg.model_check.precision.hooks import OUTSIDE
from nbpkg.model_check.precision.judging import judge_step, reporting_errors_of
from nbpkg.model_check.precision.new_weights import choose_new_weights
from nbpkg.model_check.precision.parts import is_in, read_part, recorded_part
from nbpkg.model_check.precision.recording import Recording, record_step
from nbpkg.model_check.precision.recording_file import RecordingFile, is_recording, on_disk, open_recording
from nbpkg.model_check.precision.result import Precision, PrecisionMeta, Recorded
from nbpkg.model_check.precision.runs import CheckedStep
from nbpkg.results.provenance import provenance
from nbpkg.results.verdict import Finding
from nbpkg.runtime import devices
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.files import PathLike, as_path, check_output
from nbpkg.runtime.tensor_store import SizeLimitError, writing
from nbpkg.step.batch import Batch, Inputs
from nbpkg.step.loss import Loss
from nbpkg.step.prepare import Setup, prepare
from nbpkg.step.session import open_session
from nbpkg.step.step import Step
from nbpkg.step.wrappers import as_module, name_of

_PARALLEL_SIZES = ("tensor_model_parallel_size", "context_parallel_size", "expert_model_parallel_size")


def precision(
    model: nn.Module | Sequence[nn.Module],
    inputs: Inputs,
    *,
    reference: nn.Module | PathLike | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    loss: Loss | None = None,
    autocast: str | torch.dtype | None = None,
    modules: str | Sequence[str] | None = None,
    progress: bool = True,
) -> Precision:
    """Checks each module's forward and backward against float64 on the CPU, on the same inputs and gradients.

    Args:
        model: It runs in training mode with dropout off, and is left as it was found.
        inputs: A dict of its keyword arguments, or a tuple, a list or one tensor for its positional ones.
        reference: A model to trust instead, with the same weights, such as the plain form of a fused one. Or the
            path of a file from `record`, made with the same weights and batch, perhaps on another machine.
        device: The device under test. By default `NBPKG_DEVICE`, else npu, cuda or cpu.
        dtype: What to cast the model to, as `model.to` would. By default it is not cast.
        loss: A function of the model's output, or a criterion whose target is the last of `inputs`.
        autocast: "bfloat16" or "float16". By default, that of an autocast which is already active.
        modules: The path of a module to check with its submodules, or a list of paths. By default, all.
        progress: Whether a long check says how much memory and disk it needs, and shows a progress bar.

    Returns:
        A row for each module and direction. `.ok` is true only if every row passes.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
        >>> nbpkg.precision(model, torch.randn(4, 8), autocast="bfloat16").ok
        True
        >>> hook = model[1].register_forward_hook(lambda module, args, output: output.half().float())
        >>> nbpkg.precision(model, torch.randn(4, 8)).first_failure.module
        '1'
    """
    setup = prepare(model, device=device, dtype=dtype, autocast=autocast, loss=loss)
    tested, batch = setup.model, setup.read_batch(inputs)
    part, paths = read_part(modules, tested), [path for path, _ in tested.named_modules()]
    with ExitStack() as stack:
        if isinstance(reference, str | os.PathLike):
            file, trusted = stack.enter_context(open_recording(reference)), tested
            part = recorded_part(file.origin["modules"] or [""], None if modules is None else part, paths)
            shared = set(file.recording.paths)
        else:
            file, trusted = None, tested if reference is None else as_module(reference)
            shared = {path for path, _ in trusted.named_modules() if is_in(path, part)}
        if missing := [path for path in part if path not in shared]:
            raise Error(f"The reference has no module {missing[0]!r}.")

        step = stack.enter_context(_open_step(setup, batch))
        if file:
            check_fingerprints(fingerprints(tested, step.batch), file.fingerprints)
        with reporting_errors_of("The model"):
            if sizes := needs.measure_sizes(step, part, progress):
                needs.check_room_for_precision(step, sizes, part)
        # A module that the reference lacks counts as its caller's code.
        judged = judge_step(step, [path for path in paths if path in shared], part, file or trusted)
        recording = judged.recording
        meta: PrecisionMeta = {
            **_describe_step(step, recording, part),
            "reference": file.origin["model"] if file else name_of(trusted),
            "never_called": [path for path in recording.never_called if is_in(path, part)],
            "unmatched": [path for path in paths if is_in(path, part) and path not in recording.paths],
            "unsteady": judged.nondeterminism,
        }

    rows = [outcome.row() for outcome in judged.outcomes]
    if not rows:
        raise Error(f"Nothing was checked: this step never calls {', '.join(part)}.")
    findings = list(recording.findings)
    for name, tensor in batch.tensors().items():
        if setup.dtype and rounds_integers(tensor, setup.dtype):
            text = f"The cast rounds the integers in {name}, and that was not judged."
            advice = "Pass them as integers, or use `autocast=`."
            findings.append(Finding("rounded_integers", "inconclusive", text, advice))
    if recording.gradient_sizes and judged.zeros >= recording.gradient_sizes.keys():
        text = "Every parameter's gradient is zero, so a wrong backward would not have shown."
        findings.append(Finding("zero_gradients", "inconclusive", text, "Check the loss and the labels."))
    if file:
        meta["recording"] = file.origin
    elif trusted is tested:
        text = (
            "The reference is the same code in float64, so a formula that is wrong in every dtype would pass."
        )
        findings.append(Finding("own_reference", "note", text, "To rule that out, pass `reference=`."))
    result = Precision._from_rows(rows, meta)
    result._add_findings(findings)
    return result


def record(
    model: nn.Module | Sequence[nn.Module],
    inputs: Inputs,
    path: PathLike,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    loss: Loss | None = None,
    autocast: str | torch.dtype | None = None,
    modules: str | Sequence[str] | None = None,
    max_gib: float | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Writes one step's values and gradients at every module boundary, for `precision` on another machine.

    Args:
        model: It runs in training mode with dropout off, and is left as it was found.
        inputs: A dict of its keyword arguments, or a tuple, a list or one tensor for its positional ones.
        path: The safetensors file to write. It holds the batch, and only fingerprints of the weights.
        device: The device to record on. By default `NBPKG_DEVICE`, else npu, cuda or cpu.
        dtype: What to cast the model to, as `model.to` would. By default it is not cast.
        loss: A function of the model's output, or a criterion whose target is the last of `inputs`.
        autocast: "bfloat16" or "float16". By default, that of an autocast which is already active.
        modules: The path of a module to record with its submodules, or a list of paths. By default, all.
        max_gib: The file's size limit. By default, only the free disk limits it.
        overwrite: Let `path` replace a file that is not a recording.
        progress: Whether a long call says how much disk it needs, and shows a progress bar.

    Returns:
        The file's path, to pass as `precision(model, inputs, reference=path)`.

    Example:
        >>> import tempfile
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()), torch.randn(4, 8)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = nbpkg.record(model, x, f"{folder}/step.safetensors")
        ...     nbpkg.precision(model, x, reference=path, dtype="bfloat16").ok
        True
    """
    max_gib = math.inf if max_gib is None else max_gib
    if isinstance(max_gib, bool) or not isinstance(max_gib, Real) or not max_gib > 0:
        raise Error(f"`max_gib` must be a number above 0. Got {max_gib!r}.")
    setup = prepare(model, device=device, dtype=dtype, autocast=autocast, loss=loss)
    batch, part = setup.read_batch(inputs), read_part(modules, setup.model)
    paths = [name for name, _ in setup.model.named_modules() if is_in(name, part)]
    check_output(path, is_recording, overwrite=overwrite)
    try:
        with writing(path, max_gib * 2**30) as writer, _open_step(setup, batch) as step:
            recording, start = on_disk(paths, writer), fingerprints(step.model, step.batch)
            new_weights = choose_new_weights(step.model)
            with reporting_errors_of("The model"):
                if sizes := needs.measure_sizes(step, part, progress):
                    steps = 2 if new_weights else 1
                    needs.check_room_for_record(step, sizes, part, steps, as_path(path), max_gib * 2**30)
                record_step(step, recording)
                (second_run,) = DeterminismCheck(step, recording).runs
                if not any(site.module != OUTSIDE and site.is_boundary for site in recording.values):
                    raise Error(f"Nothing was recorded: this step never calls {', '.join(part)}.")
                errors = {site: found.error for site, found in second_run.items()}
                file = RecordingFile(recording, _describe_step(step, recording, part), start, errors)
                if new_weights:
                    file.second_step = new_weights, on_disk(paths, writer)
                    record_step(step.with_weights(new_weights), file.second_step[1])
            writer.metadata = file.metadata()
    except SizeLimitError:
        raise Error(
            f"The recording would exceed max_gib={max_gib:g}, so nothing was written. "
            "Record a part with `modules=`, shorten the batch, or raise `max_gib`."
        ) from None
    return as_path(path)


@contextmanager
def _open_step(setup: Setup, batch: Batch) -> Iterator[CheckedStep]:
    with open_session(setup, plain=True) as session:
        configs = [vars(module).get("config") for module in session.model.modules()]
        is_split = any((getattr(config, size, 1) or 1) > 1 for config in configs for size in _PARALLEL_SIZES)
        if is_split or any(hasattr(parameter, "device_mesh") for parameter in session.model.parameters()):
            raise Error("A model whose layers are split over ranks cannot be checked. Build it on one rank.")
        devices.choose_dtype(_weight_dtype(session), session.device)  # raises if the device lacks it
        yield CheckedStep(session, batch)


def _weight_dtype(session: Setup) -> torch.dtype:
    return session.dtype or coarsest(float_dtypes(session.model.parameters()))


def _describe_step(step: Step, recording: Recording, part: list[str]) -> Recorded:
    return {
        **provenance(step.device, 0),
        "model": step.session.name,
        "dtype": dtype_name(_weight_dtype(step.session)),
        "autocast": " and ".join(sorted(map(dtype_name, recording.autocasts))) or None,
        "loss": step.objective.name,
        "modules": None if "" in part else part,
    }
