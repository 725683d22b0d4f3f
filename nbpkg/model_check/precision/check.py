"""`nbpkg.precision` and `nbpkg.record`. docs/precision.md and docs/recordings.md explain the method."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from difflib import get_close_matches
from numbers import Real
from pathlib import Path

import torch
from torch import nn

from nbpkg.errors import Error, describe
from nbpkg.model_check.precision.against_recording import judge_against_recording
from nbpkg.model_check.precision.difference import coarsest, float_dtypes, rounds_integers
from nbpkg.model_check.precision.fingerprints import check_fingerprints, fingerprints
from nbpkg.model_check.precision.hooks import LOSS, OUTSIDE
from nbpkg.model_check.precision.recording import Recording, record_step
from nbpkg.model_check.precision.recording_file import RecordingFile, is_recording, on_disk, open_recording
from nbpkg.model_check.precision.reference import Float64Reference
from nbpkg.model_check.precision.result import Precision, PrecisionMeta, Recorded
from nbpkg.model_check.precision.rule import DeterminismCheck, Outcome, judge
from nbpkg.results.provenance import provenance
from nbpkg.results.verdict import Finding
from nbpkg.runtime import devices
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.files import DISK_FULL, PathLike, as_path, cannot_write, check_output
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
) -> Precision:
    """Checks each module's forward and backward against float64 on the CPU, on the same inputs and gradients.

    Args:
        model: It runs in training mode with dropout off, and is left as it was found.
        inputs: A dict of its keyword arguments, or a tuple, a list or one tensor for its positional ones.
        reference: A model to trust instead, with the same weights and module names. Or the path of a
            file from `record`, made with the same weights and batch, to compare with another machine.
        device: The device under test. By default `NBPKG_DEVICE`, else npu, cuda or cpu.
        dtype: What to cast the model to, as `model.to` would. By default it is not cast.
        loss: A function of the model's output, or a criterion whose target is the last of `inputs`.
        autocast: "bfloat16" or "float16". By default, that of an autocast which is already active.
        modules: The path of a module to check with its submodules, or a list of paths. By default, all.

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
    part, paths = _read_part(modules, tested), [path for path, _ in tested.named_modules()]
    with ExitStack() as stack:
        if isinstance(reference, str | os.PathLike):
            file, trusted = stack.enter_context(open_recording(reference)), tested
            part = _recorded_part(file, None if modules is None else part, paths)
            shared = set(file.recording.paths)
        else:
            file, trusted = None, tested if reference is None else as_module(reference)
            shared = {path for path, _ in trusted.named_modules() if _is_in(path, part)}
        if missing := [path for path in part if path not in shared]:
            raise Error(f"The reference has no module {missing[0]!r}.")
        # A module that the reference lacks counts as its caller's code.
        recording = Recording([path for path in paths if path in shared])
        source = file.recording if file else None

        step = stack.enter_context(_open_step(setup, batch))
        if file:
            check_fingerprints(fingerprints(tested, step.batch), file.fingerprints)
        with _reporting_errors_of("The model"):
            record_step(step, recording, source)
            determinism = DeterminismCheck(step, recording, source)
        if file:
            outcomes = judge_against_recording(step, recording, file)
        else:
            with _reporting_errors_of("On the CPU in float64, the reference"):
                outcomes = _judge_against_model(step, recording, trusted)
        with _reporting_errors_of("The model"):
            nondeterminism = determinism.review(outcomes)
        meta: PrecisionMeta = {
            **_describe_step(step, recording, part),
            "reference": file.origin["model"] if file else name_of(trusted),
            "never_called": [path for path in recording.never_called if _is_in(path, part)],
            "unmatched": [path for path in paths if _is_in(path, part) and path not in shared],
            "unsteady": nondeterminism,
        }

    rows = [outcome.row() for outcome in outcomes if _is_in(outcome.site.module, part)]
    if not rows:
        raise Error(f"Nothing was checked: this step never calls {', '.join(part)}.")
    findings = list(recording.findings)
    for name, tensor in batch.tensors().items():
        if setup.dtype and rounds_integers(tensor, setup.dtype):
            text = f"The cast rounds the integers in {name}, and that was not judged."
            advice = "Pass them as integers, or use `autocast=`."
            findings.append(Finding("rounded_integers", "inconclusive", text, advice))
    gradients = [recording.values[site] for site in recording.gradient_sizes]
    if gradients and not any(each.any() for each in gradients):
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
    max_gib: float = 2.0,
    overwrite: bool = False,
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
        max_gib: The file's size limit. A step that needs more is an error, and nothing is written.
        overwrite: Let `path` replace a file that is not a recording.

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
    if isinstance(max_gib, bool) or not isinstance(max_gib, Real) or not max_gib > 0:
        raise Error(f"`max_gib` must be a number above 0. Got {max_gib!r}.")
    setup = prepare(model, device=device, dtype=dtype, autocast=autocast, loss=loss)
    batch, part = setup.read_batch(inputs), _read_part(modules, setup.model)
    paths = [name for name, _ in setup.model.named_modules() if _is_in(name, part)]
    check_output(path, is_recording, overwrite=overwrite)
    try:
        with writing(path, max_gib * 2**30) as writer, _open_step(setup, batch) as step:
            recording, start = on_disk(paths, writer), fingerprints(step.model, step.batch)
            with _reporting_errors_of("The model"):
                record_step(step, recording)
                (second_run,) = DeterminismCheck(step, recording).runs
            if all(site.module == OUTSIDE for site in recording.values):
                raise Error(f"Nothing was recorded: this step never calls {', '.join(part)}.")
            errors = {site: found.error for site, found in second_run.items()}
            file = RecordingFile(recording, _describe_step(step, recording, part), start, errors)
            writer.metadata = file.metadata()
    except SizeLimitError:
        last = next((site for site in reversed(list(recording.values)) if site.module != OUTSIDE), None)
        where = f" after the {last.direction} of {last.module or 'the model'}" if last else ""
        raise Error(
            f"The recording would exceed max_gib={max_gib:g}{where}, so nothing was written. "
            "Record a part with `modules=`, shorten the batch, or raise `max_gib`."
        ) from None
    return as_path(path)


@contextmanager
def _open_step(setup: Setup, batch: Batch) -> Iterator[Step]:
    with open_session(setup, plain=True) as session:
        configs = [vars(module).get("config") for module in session.model.modules()]
        is_split = any((getattr(config, size, 1) or 1) > 1 for config in configs for size in _PARALLEL_SIZES)
        if is_split or any(hasattr(parameter, "device_mesh") for parameter in session.model.parameters()):
            raise Error("A model whose layers are split over ranks cannot be checked. Build it on one rank.")
        devices.choose_dtype(_weight_dtype(session), session.device)  # raises if the device lacks it
        yield Step(session, batch)


def _weight_dtype(session: Setup) -> torch.dtype:
    return session.dtype or coarsest(float_dtypes(session.model.parameters()))


def _judge_against_model(step: Step, recording: Recording, trusted: nn.Module) -> list[Outcome]:
    """Returns the outcomes of a recorded step, with `trusted` in float64 as its reference."""
    with ExitStack() as stack:
        if trusted is not step.model:
            setup = replace(prepare(trusted, loss=step.session.loss, move=False), autocast=None)
            step = Step(stack.enter_context(open_session(setup, plain=True)), step.batch)
        reference = Float64Reference(step, recording)
        reference.measure()
        compared = {site.module for site in reference.differences if site.direction == "forward"}
        if recording.values and not compared - {LOSS}:
            raise Error(
                "No output could be compared. The modules to check must return tensors, and a reference must "
                "have modules of the same names and output shapes."
            )
        return reference.confirmed(lambda: judge(recording, reference))


def _describe_step(step: Step, recording: Recording, part: list[str]) -> Recorded:
    return {
        **provenance(step.device, 0),
        "model": step.session.name,
        "dtype": dtype_name(_weight_dtype(step.session)),
        "autocast": " and ".join(sorted(map(dtype_name, recording.autocasts))) or None,
        "loss": step.objective.name,
        "modules": None if "" in part else part,
    }


def _read_part(modules: str | Sequence[str] | None, model: nn.Module) -> list[str]:
    """Returns the paths that `modules` names. A module with several paths gets its first, and the root is ""."""
    if modules is None:
        return [""]
    part = [modules] if isinstance(modules, str) else modules
    if not isinstance(part, list | tuple) or not part or not all(isinstance(path, str) for path in part):
        raise Error("`modules` must be a module's path, such as 'model.layers.0', or a list of paths.")
    known = dict(model.named_modules(remove_duplicate=False))
    for path in part:
        if path not in known:
            raise Error(f"The model has no module {path!r}. The nearest are: {_nearest(path, list(known))}.")
    first_paths = {module: path for path, module in model.named_modules()}
    return [first_paths[known[path]] for path in part]


def _recorded_part(file: RecordingFile, part: list[str] | None, known: list[str]) -> list[str]:
    """Returns the modules to compare, which are by default all that were recorded."""
    held = file.origin["modules"] or [""]
    for path in part or []:
        if not _is_in(path, held):
            raise Error(f"The recording holds only {', '.join(held)}, and not all of {path or 'the model'}.")
    for path in held:
        if path not in known:
            near = _nearest(path, known)
            raise Error(f"The recording is of {path}, which this model lacks. The nearest are: {near}.")
    return part or held


def _is_in(path: str, part: list[str]) -> bool:
    return any(outer in ("", path) or path.startswith(f"{outer}.") for outer in part)


def _nearest(path: str, known: list[str]) -> str:
    return ", ".join(filter(None, get_close_matches(path, known, n=5, cutoff=0)))


@contextmanager
def _reporting_errors_of(who: str) -> Iterator[None]:
    """Turns an exception from the user's code into an Error that says who raised it."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:  # the hooks write while the model runs
            raise cannot_write("this step's tensors", error) from error
        raise Error(f"{who} fails on these inputs, with {describe(error)}") from error
