"""`nbpkg.precision`. docs/precision.md explains the method."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches

import torch
from torch import nn

from nbpkg.errors import Error, describe
from nbpkg.numerics.dtypes import coarsest, dtypes_of
from nbpkg.numerics.following import rounds_whole_numbers
from nbpkg.numerics.judging import Finding, judge
from nbpkg.numerics.recording import Recording, Trial, record
from nbpkg.numerics.reference import refer, shake
from nbpkg.numerics.repeating import Repeats, blames_anywhere
from nbpkg.numerics.result import Precision, PrecisionMeta
from nbpkg.numerics.taps import LOSS
from nbpkg.results.provenance import provenance
from nbpkg.runtime import devices
from nbpkg.stepping.autocast import choose_autocast
from nbpkg.stepping.batch import Inputs, read_batch
from nbpkg.stepping.loan import borrowed
from nbpkg.stepping.loss import Loss, Objective
from nbpkg.stepping.wrappers import as_module, name_of


def precision(
    model: nn.Module | Sequence[nn.Module],
    inputs: Inputs,
    *,
    reference: nn.Module | None = None,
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
        reference: A model to trust instead, with the same weights and module names.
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
    tested = as_module(model)
    trusted = tested if reference is None else as_module(reference)
    chosen = devices.choose_device(device)
    cast = None if dtype is None else devices.choose_dtype(dtype, chosen)
    objective, batch = Objective(loss), read_batch(inputs, tested, loss)
    mixed, part = choose_autocast(autocast, chosen), _read_part(modules, tested)
    paths = [path for path, _ in tested.named_modules() if _lies_in(path, part)]
    unmatched = _unmatched(paths, trusted)
    if missing := [path for path in part if path in unmatched]:
        raise Error(f"The reference has no module {missing[0]!r}.")

    with borrowed(tested, chosen, cast, beside=[loss], whole=True, keep_weights=False) as loan:
        _refuse_split_layers(tested)
        kept_in = devices.choose_dtype(cast or coarsest(dtypes_of(tested.parameters())), chosen)
        trial = Trial(loan, batch.placed(chosen, cast), objective, mixed)
        with _blaming("The model"):
            recording = record(trial, [path for path in paths if path not in unmatched])
            repeats = Repeats(trial, recording)
        with _blaming("On the CPU in float64, the reference"):
            findings = _compare(trial, trusted, recording)
        with _blaming("The model"):
            unsteady = repeats.review(findings)

    for name, tensor in batch.tensors().items():
        if cast and rounds_whole_numbers(tensor, cast):
            recording.left_out.append(
                f"The cast rounds the whole numbers in {name}, and that was not judged."
            )
    if not findings:
        raise Error(f"Nothing was checked: this step never calls {', '.join(part)}.")
    meta: PrecisionMeta = {
        **provenance(chosen, 0),
        "model": name_of(tested),
        "reference": name_of(trusted),
        "dtype": devices.dtype_name(kept_in),
        "autocast": " and ".join(sorted(map(devices.dtype_name, recording.autocasts))) or None,
        "loss": objective.name,
        "modules": None if "" in part else part,
        "never_called": recording.never_called,
        "unmatched": unmatched,
        "unsteady": unsteady,
        "left_out": recording.left_out,
    }
    return Precision._from_rows([finding.row() for finding in findings], meta)


def _compare(trial: Trial, trusted: nn.Module, recording: Recording) -> list[Finding]:
    """Returns the findings on a recording, with `trusted` as its reference."""
    with ExitStack() as stack:
        if trusted is not trial.loan.model:
            loan = stack.enter_context(
                borrowed(trusted, beside=[trial.objective.loss], whole=True, keep_weights=False)
            )
            trial = Trial(loan, trial.batch, trial.objective)
        reference = refer(trial, recording)
        if recording.values and not any(
            at.direction == "forward" and at.module != LOSS for at in reference.exact
        ):
            raise Error(
                "No output could be compared. The modules to check must return tensors, and a reference must "
                "have modules of the same names and output shapes."
            )
        findings = judge(recording, reference)
        if blames_anywhere(findings):  # a kink, such as a maximum's, may lie on the other side
            shake(trial, recording, reference, sign=-1)
            findings = judge(recording, reference)
    return findings


def _read_part(modules: str | Sequence[str] | None, model: nn.Module) -> list[str]:
    """Returns the paths that `modules` names, each as the model first lists its module."""
    if modules is None:
        return [""]
    part = [modules] if isinstance(modules, str) else modules
    if not isinstance(part, list | tuple) or not part or not all(isinstance(path, str) for path in part):
        raise Error("`modules` must be a module's path, such as 'model.layers.0', or a list of paths.")
    known = dict(model.named_modules(remove_duplicate=False))
    for path in part:
        if path not in known:
            near = get_close_matches(path, known, n=5, cutoff=0)
            raise Error(
                f"The model has no module {path!r}. The nearest are: {', '.join(filter(None, near))}."
            )
    first_names = {module: path for path, module in model.named_modules()}
    return [first_names[known[path]] for path in part]


def _lies_in(path: str, part: list[str]) -> bool:
    return any(outer in ("", path) or path.startswith(f"{outer}.") for outer in part)


def _unmatched(paths: list[str], trusted: nn.Module) -> list[str]:
    """Returns the paths that the reference lacks. Their code counts as their callers'."""
    known = dict(trusted.named_modules())
    return [path for path in paths if path not in known]


def _refuse_split_layers(model: nn.Module) -> None:
    sizes = ("tensor_model_parallel_size", "context_parallel_size", "expert_model_parallel_size")
    configs = [vars(module).get("config") for module in model.modules()]
    split = any((getattr(config, size, 1) or 1) > 1 for config in configs for size in sizes)
    if split or any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        raise Error("A model whose layers are split over ranks cannot be checked. Build it on one rank.")


@contextmanager
def _blaming(who: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Error):
            raise
        raise Error(f"{who} fails on these inputs, with {describe(error)}") from error
