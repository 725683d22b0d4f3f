"""`nbpkg.record`. docs/recordings.md explains it."""

import tempfile
from collections.abc import Sequence
from numbers import Real
from pathlib import Path

import torch
from torch import nn

from nbpkg.errors import Error
from nbpkg.model_check.precision.dtypes import coarsest, dtypes_of
from nbpkg.model_check.precision.fingerprints import fingerprints
from nbpkg.model_check.precision.meta import Recorded
from nbpkg.model_check.precision.parts import blaming, lies_in, read_part, refuse_split_layers
from nbpkg.model_check.precision.recording import Recording, Trial
from nbpkg.model_check.precision.recording import record as record_step
from nbpkg.model_check.precision.repeating import repeat
from nbpkg.model_check.precision.saved import Saved, on_shelf, write
from nbpkg.model_check.precision.shelf import Shelf, TooLarge
from nbpkg.model_check.precision.taps import OUTSIDE
from nbpkg.results.provenance import provenance
from nbpkg.results.sharing import redact
from nbpkg.runtime import devices
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.files import PathLike, as_path, check_output, opening, replacing
from nbpkg.step.autocast import choose_autocast
from nbpkg.step.batch import Inputs, read_batch
from nbpkg.step.loss import Loss, Objective
from nbpkg.step.session import open_session
from nbpkg.step.wrappers import as_module, name_of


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
    """Writes one step's values and gradients at every module's edge, for `precision` on another machine.

    Args:
        model: It runs in training mode with dropout off, and is left as it was found.
        inputs: A dict of its keyword arguments, or a tuple, a list or one tensor for its positional ones.
        path: The safetensors file to write. It holds the batch, and of the weights only fingerprints.
        device: The device to record on. By default `NBPKG_DEVICE`, else npu, cuda or cpu.
        dtype: What to cast the model to, as `model.to` would. By default it is not cast.
        loss: A function of the model's output, or a criterion whose target is the last of `inputs`.
        autocast: "bfloat16" or "float16". By default, that of an autocast which is on already.
        modules: The path of a module to record with all that it holds, or a list of paths. By default, all.
        max_gib: The most that the file may take. A step that needs more is an error, and nothing is written.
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
    tested, chosen = as_module(model), devices.choose_device(device)
    cast = None if dtype is None else devices.choose_dtype(dtype, chosen)
    objective, batch = Objective(loss), read_batch(inputs, tested, loss)
    mixed, part = choose_autocast(autocast, chosen), read_part(modules, tested)
    paths = [name for name, _ in tested.named_modules() if lies_in(name, part)]
    check_output(path, is_recording, overwrite=overwrite)

    with replacing(path) as draft, tempfile.TemporaryFile(dir=draft.parent) as spool:
        shelf = Shelf(spool, max_gib * 2**30)
        recording = on_shelf(paths, shelf)
        try:
            with open_session(tested, chosen, cast, beside=[loss], whole=True, keep_weights=False) as session:
                refuse_split_layers(tested)
                kept_in = devices.choose_dtype(cast or coarsest(dtypes_of(tested.parameters())), chosen)
                trial = Trial(session, batch.placed(chosen, cast), objective, mixed)
                prints = fingerprints(tested, trial.batch)
                with blaming("The model"):
                    record_step(trial, recording)
                    again, _ = repeat(trial, recording)
            if all(place.module == OUTSIDE for place in recording.values):
                raise Error(f"Nothing was recorded: this step never calls {', '.join(part)}.")
            origin: Recorded = {
                **provenance(chosen, 0),
                "model": name_of(tested),
                "dtype": dtype_name(kept_in),
                "autocast": recording.autocast_names(),
                "loss": objective.name,
                "modules": None if "" in part else part,
            }
            strays = {place: measure.gap for place, measure in again.items()}
            write(Saved(recording, redact(origin), prints, strays), shelf, draft)
        except TooLarge:
            raise Error(
                f"The recording would exceed max_gib={max_gib:g}{_how_far(recording)}, so nothing was written. "
                "Record a part with `modules=`, shorten the batch, or raise `max_gib`."
            ) from None
    return as_path(path)


def is_recording(path: Path) -> bool:
    return b'"nbpkg.recording"' in opening(path, 64)  # the first key of its header


def _how_far(recording: Recording) -> str:
    places = [place for place in recording.values if place.module != OUTSIDE]
    return f" after the {places[-1].direction} of {places[-1].module or 'the model'}" if places else ""
