"""`nbpkg.precision`. docs/precision.md explains the method."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import nn

from nbpkg.errors import Error
from nbpkg.model_check.precision.comparing import compare, recorded_part, refuse_another_start
from nbpkg.model_check.precision.dtypes import coarsest, dtypes_of
from nbpkg.model_check.precision.following import rounds_whole_numbers
from nbpkg.model_check.precision.judging import Outcome, judge
from nbpkg.model_check.precision.meta import PrecisionMeta
from nbpkg.model_check.precision.parts import blaming, lies_in, read_part, refuse_split_layers
from nbpkg.model_check.precision.recording import Recording, Trial, record
from nbpkg.model_check.precision.reference import refer, shake
from nbpkg.model_check.precision.repeating import Repeats, blames_anywhere
from nbpkg.model_check.precision.result import Precision
from nbpkg.model_check.precision.saved import opened
from nbpkg.model_check.precision.taps import LOSS
from nbpkg.results.provenance import provenance
from nbpkg.results.verdict import Finding
from nbpkg.runtime import devices
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.files import PathLike
from nbpkg.step.autocast import choose_autocast
from nbpkg.step.batch import Inputs, read_batch
from nbpkg.step.loss import Loss, Objective
from nbpkg.step.session import open_session
from nbpkg.step.wrappers import as_module, name_of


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
        autocast: "bfloat16" or "float16". By default, that of an autocast which is on already.
        modules: The path of a module to check with all that it holds, or a list of paths. By default, all.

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
    tested, is_recorded = as_module(model), isinstance(reference, str | os.PathLike)
    trusted = tested if reference is None or is_recorded else as_module(reference)
    chosen = devices.choose_device(device)
    cast = None if dtype is None else devices.choose_dtype(dtype, chosen)
    objective, batch = Objective(loss), read_batch(inputs, tested, loss)
    mixed, part = choose_autocast(autocast, chosen), read_part(modules, tested)
    own_paths = [path for path, _ in tested.named_modules()]

    with ExitStack() as stack:
        saved = stack.enter_context(opened(reference)) if isinstance(reference, str | os.PathLike) else None
        if saved:
            part = recorded_part(saved, None if modules is None else part, own_paths)
        known = set(saved.recording.paths if saved else dict(trusted.named_modules()))
        unmatched = [path for path in own_paths if lies_in(path, part) and path not in known]
        if missing := [path for path in part if path in unmatched]:
            raise Error(f"The reference has no module {missing[0]!r}.")
        # A module that the reference lacks counts as its caller's code. A recording is followed at all its edges.
        recording = Recording(
            [path for path in own_paths if path in known and (saved or lies_in(path, part))]
        )

        session = stack.enter_context(
            open_session(tested, chosen, cast, beside=[loss], whole=True, keep_weights=False)
        )
        refuse_split_layers(tested)
        kept_in = devices.choose_dtype(cast or coarsest(dtypes_of(tested.parameters())), chosen)
        trial, lead = Trial(session, batch.placed(chosen, cast), objective, mixed), None
        if saved:
            refuse_another_start(trial, saved)
            lead = saved.recording
        with blaming("The model"):
            recording = record(trial, recording, lead)
            repeats = Repeats(trial, recording, lead)
        if saved:
            outcomes = compare(trial, recording, saved)
        else:
            with blaming("On the CPU in float64, the reference"):
                outcomes = _compare(trial, trusted, recording)
        with blaming("The model"):
            unsteady = repeats.review(outcomes)

    if saved:
        outcomes = [outcome for outcome in outcomes if lies_in(outcome.place.module, part)]
        recording.never_called = [path for path in recording.never_called if lies_in(path, part)]
    for name, tensor in batch.tensors().items():
        if cast and rounds_whole_numbers(tensor, cast):
            text = f"The cast rounds the integers in {name}, and that was not judged."
            recording.findings.append(
                Finding(
                    "rounded_integers", "inconclusive", text, "Pass them as integers, or use `autocast=`."
                )
            )
    if recording.sketched and not any(recording.values[place].any() for place in recording.sketched):
        text = "Every parameter's gradient is zero, so a wrong backward would not have shown."
        recording.findings.append(
            Finding("zero_gradients", "inconclusive", text, "Check the loss and the labels.")
        )
    if not saved and trusted is tested:
        text = (
            "The reference is the same code in float64, so a formula that is wrong in every dtype would pass."
        )
        recording.findings.append(
            Finding("own_reference", "note", text, "To rule that out, pass `reference=`.")
        )
    if not outcomes:
        raise Error(f"Nothing was checked: this step never calls {', '.join(part)}.")
    meta: PrecisionMeta = {
        **provenance(chosen, 0),
        "model": name_of(tested),
        "reference": saved.origin["model"] if saved else name_of(trusted),
        "dtype": dtype_name(kept_in),
        "autocast": recording.autocast_names(),
        "loss": objective.name,
        "modules": None if "" in part else part,
        "never_called": recording.never_called,
        "unmatched": unmatched,
        "unsteady": unsteady,
    }
    if saved:
        meta["recording"] = saved.origin
    result = Precision._from_rows([outcome.row() for outcome in outcomes], meta)
    result._add_findings(recording.findings)
    return result


def _compare(trial: Trial, trusted: nn.Module, recording: Recording) -> list[Outcome]:
    """Returns the outcomes on a recording, with `trusted` as its reference."""
    with ExitStack() as stack:
        if trusted is not trial.session.model:
            session = stack.enter_context(
                open_session(trusted, beside=[trial.objective.loss], whole=True, keep_weights=False)
            )
            trial = Trial(session, trial.batch, trial.objective)
        reference = refer(trial, recording)
        if recording.values and not any(
            at.direction == "forward" and at.module != LOSS for at in reference.exact
        ):
            raise Error(
                "No output could be compared. The modules to check must return tensors, and a reference must "
                "have modules of the same names and output shapes."
            )
        outcomes = judge(recording, reference)
        if blames_anywhere(outcomes):  # a kink, such as a maximum's, may lie on the other side
            shake(trial, recording, reference, sign=-1)
            outcomes = judge(recording, reference)
    return outcomes
