"""What each command does. Each imports what it needs, so that `--help` stays quick."""

import inspect
import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import nbpkg
from nbpkg.cli.options import build_parser
from nbpkg.errors import Error
from nbpkg.runtime.files import as_path, atomic_write, check_output, check_writable, same_file

_INPUTS = ("model", "kernel", "implementation", "loss", "reference", "torch_npu", "file", "profile", "log")
_TOPIC_WIDTH = 15


def _call(function: Callable[..., Any], args: Namespace, *positional: Any, **keywords: Any) -> Any:
    """Calls a function, with each option that was given as the keyword-only argument of the same name."""
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and getattr(args, name, None) is not None:
            keywords.setdefault(name, getattr(args, name))
    return function(*positional, **keywords)


def _refuse(args: Namespace, options: Sequence[str], subject: str) -> None:
    if given := [name for name in options if getattr(args, name)]:
        raise Error(f"--{given[0].replace('_', '-')} is not for {subject}.")


def _input_paths(args: Namespace) -> list[str]:
    """Returns the files and folders that a command reads. That of `my.py:build` is `my.py`."""
    names = [name for option in _INPUTS if (name := getattr(args, option, None))]
    return [*names, *(name.rpartition(":")[0] for name in names)]


def _check_out(args: Namespace) -> None:
    from nbpkg.results.store import check_target

    check_target(args.out, args.command, args.overwrite, _input_paths(args))


def _finish(result: Any, args: Namespace, *details: object) -> int:
    """Saves the result, prints its verdict, and returns the exit code. Either may fail without the other."""
    try:
        details += (f"Saved {result.save(args.out, overwrite=args.overwrite)}",)
    finally:
        print(result, *details, sep="\n")
    return 0 if result.ok else 1


def report(args: Namespace) -> int:
    print(_call(nbpkg.report, args, args.notebook, args.out))
    return 0


def init(args: Namespace) -> int:
    """Copies the notebooks and their data into a folder. If one of them is refused, nothing is copied."""
    package = Path(nbpkg.__file__).parent
    home = package / "starter" if (package / "starter").is_dir() else package.parent  # a wheel, or a checkout
    sources = [file for part in ("notebooks", "data") for file in sorted((home / part).glob("[!.]*"))]
    folder = as_path(args.folder)
    contents = {folder / file.relative_to(home): file.read_bytes() for file in sources if file.is_file()}
    for target in contents:  # an edited notebook is the user's own
        check_output(target, lambda file: file.read_bytes() == contents[file], overwrite=args.overwrite)
    for target, content in contents.items():
        with atomic_write(target) as draft:
            draft.write_bytes(content)
    print(*contents, sep="\n")
    if not all(map(find_spec, ["jupyterlab", "megatron", "transformers", "numba", "tree_sitter_bash"])):
        print('To run them all: pip install "nbpkg[notebooks]"')
    return 0


def doctor(args: Namespace) -> int:
    from nbpkg.cli.doctor import examine

    exit_code = 0
    for topic, text in examine(args.device):
        indented = text.replace("\n", "\n" + " " * _TOPIC_WIDTH)
        print(topic.ljust(_TOPIC_WIDTH) + indented, flush=True)
        if topic == "unusable":
            exit_code = 1
    return exit_code


def profile(args: Namespace) -> int:
    from nbpkg.cli import models
    from nbpkg.profiling.collectives import measure_collectives
    from nbpkg.runtime import ranks

    for_a_plan = Path(args.model).is_file()
    with ranks.init_job(args.device) as device:
        if ranks.rank() == 0:
            _check_out(args)
        if for_a_plan:
            from nbpkg.planning.layer_profile import profile_layers

            _refuse(args, ("autocast", "batch", "loss"), "the profile of a config or a launch script")
            options = {name: getattr(args, name) for name in ("env", "args", "repeats", "seed", "operators")}
            result = profile_layers(args.model, args.grid or {}, args.dtype, device=device, **options)
        else:
            if both := sorted({*(args.batch or ())} & {*(args.grid or ())}):
                raise Error(f"--batch and --grid both set {both[0]}. Keep one.")
            args.random_weights |= models.has_no_weights(args.model)
            model, inputs = models.with_batch_sizes(models.load(args.model, args.random_weights), args)
            result = _call(nbpkg.profile, args, model, inputs, device=device, loss=models.resolve(args.loss))
        if for_a_plan or ranks.world_size() > 1:
            result._add_collectives(measure_collectives(device))
        return _finish(result, args, result.table.to_string(index=False)) if ranks.rank() == 0 else 0


def plan(args: Namespace) -> int:
    _check_out(args)
    if args.write_script:
        _check_script_target(args)
    result = _call(nbpkg.plan, args, args.file)
    best = result.table.head(10).drop(columns=["dropped", "warning", "strategy_flags"]).to_string()
    cautions = result._cautions(args.row) if args.row else []
    exit_code = _finish(result, args, best, result.flags(args.row), *cautions)
    if args.write_script:
        with suppress(Error):  # a script is copied as bytes, even if its text cannot be shown
            print(*result._difference(result._original(), args.row, args.write_script).lines, sep="\n")
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always", UserWarning)
            path = result.write_script(args.write_script, args.row, overwrite=args.overwrite)
        print(*(note.message for note in notes), f"Saved {path}", sep="\n")
    return exit_code


def _check_script_target(args: Namespace) -> None:
    from nbpkg.planning.copies import check_script_target
    from nbpkg.planning.inputs.script import Script

    check_writable(args.write_script)
    if same_file(args.write_script, args.out):
        raise Error(f"The plan and the script cannot both go to {args.out}. Name another file for one.")
    script = Script.open(args.file, args.env, args.args)
    check_script_target(args.write_script, script, inputs=_input_paths(args), overwrite=args.overwrite)


def _check_model(check: Callable[..., Any], args: Namespace, loaded: Any, *rest: Any, **keywords: Any) -> Any:
    """Calls `record`, `precision` or `sweep_model` on a model and one batch."""
    from nbpkg.cli import models

    model, inputs = models.with_batch_sizes(loaded, args)
    batch = models.call_with_sizes(inputs)
    return _call(check, args, model, batch, *rest, loss=models.resolve(args.loss), **keywords)


def record(args: Namespace) -> int:
    from nbpkg.cli import models
    from nbpkg.model_check.precision.recording_file import is_recording
    from nbpkg.results.display import size

    check_output(args.out, is_recording, inputs=_input_paths(args), overwrite=args.overwrite)
    path = _check_model(nbpkg.record, args, models.load(args.model, args.random_weights), args.out)
    print(f"Saved {path} ({size(path.stat().st_size)})")
    return 0


def precision(args: Namespace) -> int:
    from nbpkg.cli import models

    _check_out(args)
    result = _check_model(nbpkg.precision, args, models.load(args.model, args.random_weights))
    tables = [
        rows.head(10).drop(columns="reason") for rows in (result.failures, result.undecided) if len(rows)
    ]
    return _finish(result, args, *(table.to_string(index=False) for table in tables))


def sweep(args: Namespace) -> int:
    from nbpkg.cli import models
    from nbpkg.runtime import ranks

    with ranks.init_job(args.device) as device:
        if ranks.rank() == 0:
            _check_out(args)
        subject = models.load_kernel_or_model(args.kernel, args.random_weights)
        if isinstance(subject, tuple):
            _refuse(
                args, ("implementation", "grid", "rules", "deterministic", "resume"), "the sweep of a model"
            )
            result = _check_model(nbpkg.sweep_model, args, subject, device=device)
        else:
            for_models = ("dtype", "autocast", "batch", "loss", "random_weights", "torch_npu")
            _refuse(args, for_models, "the sweep of a kernel")
            name = args.implementation
            implementation = models.resolve(name) if name and ":" in name else name
            result = _call(nbpkg.sweep, args, subject, device=device, implementation=implementation)
        return _finish(result, args) if ranks.rank() == 0 else 0


def watch(args: Namespace) -> int:
    from nbpkg.monitoring.watch import exec_watched

    exec_watched(args.job, args.out, args.at, args.check)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that cannot print ✓ must not cost the result
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    commands = {
        each.__name__: each for each in (report, init, doctor, profile, plan, record, precision, sweep, watch)
    }
    try:
        return commands[args.command](args)
    except Error as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails too
        return 141
