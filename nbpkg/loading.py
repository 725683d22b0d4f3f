"""`nbpkg.load`. Only a recording needs torch, so a result opens wherever pandas does."""

from typing import TYPE_CHECKING

from nbpkg.errors import Error
from nbpkg.kernels.journal import is_journal
from nbpkg.kernels.result import Sweep
from nbpkg.kernels.timing_result import Timing
from nbpkg.model_check.precision.result import Precision
from nbpkg.model_check.sweep.result import ModelSweep
from nbpkg.monitoring.comparison import RunComparison
from nbpkg.monitoring.result import Run
from nbpkg.optimizer.result import Audit
from nbpkg.planning.result import Plan
from nbpkg.profiling.kernel_details import load_operators
from nbpkg.profiling.operators import Operators
from nbpkg.profiling.result import Profile
from nbpkg.results import store
from nbpkg.runtime.files import PathLike, as_path, read_prefix

if TYPE_CHECKING:
    from nbpkg.model_check.precision.recording_view import RecordingView

AnyResult = Profile | Operators | Precision | Plan | Sweep | Timing | Audit | Run | RunComparison
KINDS: dict[str, type[AnyResult]] = {
    cls._kind: cls for cls in (Profile, Operators, Precision, Plan, Sweep, Timing, Audit, Run, RunComparison)
}


def load(path: PathLike) -> "AnyResult | RecordingView":
    """Opens a saved result. It needs no device, and runs nothing that the file holds.

    Args:
        path: A file that `.save` wrote, in this release or an earlier one, or the output of a killed sweep.
            Or a folder that `watch` wrote, also while its job is running, or a file that `record` wrote.
            Any other `.csv`, `.tsv` or `.txt` file is read as Ascend's `kernel_details.csv` or `op_summary_*.csv`.

    Returns:
        The result as it was saved: a Profile, Precision, Sweep, Timing, Plan, Audit, Run or RunComparison,
        or a table of operators. For a recording, a summary with its `meta` and its `batch`.

    Example:
        >>> result = nbpkg.sweep("group_points", implementation="torch", grid={"C": [3]})
        >>> nbpkg.load(result.save("sweep.json")) == result
        True
    """
    if as_path(path).is_dir():
        return Run._from_folder(path, load)
    if read_prefix(path, 9)[4:] == b"\0\0\0\0{":  # how a safetensors file starts
        from nbpkg.model_check.precision.recording_view import RecordingView

        return RecordingView(path)
    if as_path(path).suffix.lower() in (".csv", ".tsv", ".txt") and not store.kind_in(path):
        return load_operators(path)
    if is_journal(path):
        return Sweep._open(path)
    saved = store.read(path)
    if saved.kind not in KINDS:
        raise Error(f"{path} was saved by a newer nbpkg: it holds a {saved.kind}. Upgrade nbpkg.")
    if saved.kind == "sweep" and "model" in saved.meta:
        return ModelSweep._open(path, saved)
    return KINDS[saved.kind]._open(path, saved)
