"""What each command does with its arguments. Each imports what it needs, so that `--help` stays quick."""

import warnings
from argparse import Namespace
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import nbpkg
from nbpkg.errors import Error
from nbpkg.runtime.files import check_writable, same_file

_TOPIC_WIDTH = 15


def inputs_of(args: Namespace) -> list[str]:
    """Returns the files and folders that a command reads. That of `my.py:build` is `my.py`."""
    options = (
        "model",
        "kernel",
        "implementation",
        "loss",
        "reference",
        "torch_npu",
        "file",
        "profile",
        "log",
    )
    names = [name for option in options if (name := getattr(args, option, None))]
    return [*names, *(name.rpartition(":")[0] for name in names)]


def check_out(args: Namespace, kind: str) -> None:
    from nbpkg.results.store import check_target

    check_target(args.out, kind, args.force, inputs_of(args))


def finish(result: Any, args: Namespace, *details: object) -> int:
    """Saves the result, prints its verdict, and returns the exit code. Either may fail without the other."""
    try:
        details += (f"Saved {result.save(args.out, overwrite=args.force)}",)
    finally:
        print(result, *details, sep="\n")
    return 0 if result.ok else 1


def report(args: Namespace) -> int:
    options = {"device": args.device, "timeout": args.timeout, "overwrite": args.force}
    print(nbpkg.report(args.notebook, args.out, parameters=dict(args.parameter), **options))
    return 0


def sweep(args: Namespace) -> int:
    from nbpkg.cli.naming import kernel_or_model
    from nbpkg.runtime import ranks

    with ranks.joined(args.device) as device:
        if ranks.index() == 0:
            check_out(args, "sweep")
        options = {name: getattr(args, name) for name in ("seed", "accumulate", "isolate", "timeout")}
        subject = kernel_or_model(args.kernel, args.random_weights)
        sweep_of = _sweep_of_a_model if isinstance(subject, tuple) else _sweep_of_a_kernel
        result = sweep_of(subject, args, device=device, **options)
        return finish(result, args) if ranks.index() == 0 else 0


def _refuse_options(args: Namespace, names: tuple[str, ...], subject: str) -> None:
    if given := [name for name in names if getattr(args, name)]:
        raise Error(f"--{given[0].replace('_', '-')} is not for the sweep of a {subject}.")


def _sweep_of_a_kernel(kernel: Any, args: Namespace, **options: Any) -> Any:
    from nbpkg.cli.naming import name_or_object

    _refuse_options(args, ("dtype", "autocast", "torch_npu", "random_weights"), "kernel")
    return nbpkg.sweep(
        kernel,
        implementation=name_or_object(args.implementation),
        grid=dict(args.grid) or None,
        rules=args.rules,
        deterministic=args.deterministic,
        resume=args.resume,
        out=args.out,
        overwrite=args.force,
        **options,
    )


def _sweep_of_a_model(subject: Any, args: Namespace, **options: Any) -> Any:
    _refuse_options(args, ("implementation", "grid", "rules", "deterministic", "resume"), "model")
    model, inputs = subject
    return nbpkg.sweep_model(
        model,
        inputs() if callable(inputs) else inputs,
        dtype=args.dtype,
        autocast=args.autocast,
        torch_npu=args.torch_npu,
        **options,
    )


def profile(args: Namespace) -> int:
    from nbpkg.cli.naming import has_no_weights, named_model
    from nbpkg.profiling.collectives import measure_collectives
    from nbpkg.runtime import ranks

    for_a_plan = Path(args.model).is_file()
    with ranks.joined(args.device) as device:
        if ranks.index() == 0:
            check_out(args, "profile")
        options: dict[str, Any] = {
            "device": device,
            "dtype": args.dtype,
            "repeats": args.repeats,
            "seed": args.seed,
            "operators": args.operators,
        }
        if for_a_plan:
            from nbpkg.planning.measure import profile_layers

            result = profile_layers(
                args.model, dict(args.grid), env=dict(args.env), args=args.args, **options
            )
        else:
            model = named_model(args.model, args.random_weights or has_no_weights(args.model))
            result = nbpkg.profile(*model, grid=dict(args.grid) or None, **options)
        if for_a_plan or ranks.count() > 1:
            result._add_collectives(measure_collectives(device))
        return finish(result, args, result.table.to_string(index=False)) if ranks.index() == 0 else 0


def plan(args: Namespace) -> int:
    check_out(args, "plan")
    if args.write_script:
        _check_script_target(args)
    result = nbpkg.plan(
        args.file,
        devices=args.devices,
        memory_gib=args.memory_gib,
        search=args.search,
        log=args.log,
        env=dict(args.env),
        args=args.args,
        card=args.card,
        lora=args.lora,
        megatron=args.megatron,
        global_batch=args.global_batch,
        seq_length=args.seq_length,
        profile=args.profile,
        dtype=args.dtype,
        vocab_size=args.vocab_size,
        hardware=dict(args.hardware),
    )
    best = result.table.head(10).drop(columns=["dropped", "warning", "strategy_flags"]).to_string()
    cautions = result._cautions(args.row) if args.row else []
    exit_code = finish(result, args, best, result.flags(args.row), *cautions)
    if args.write_script:
        with suppress(Error):  # a script is copied as bytes, even if its text cannot be shown
            print(*result.diff(args.row).lines, sep="\n")
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always", UserWarning)
            path = result.write_script(args.write_script, args.row, overwrite=args.force)
        print(*(note.message for note in notes), f"Saved {path}", sep="\n")
    return exit_code


def _check_script_target(args: Namespace) -> None:
    from nbpkg.planning.copies import check_script_target
    from nbpkg.planning.inputs.script import Script

    check_writable(args.write_script)
    if same_file(args.write_script, args.out):
        raise Error(f"The plan and the script cannot both go to {args.out}. Name another file for one.")
    script = Script.open(args.file, dict(args.env), args.args)
    check_script_target(args.write_script, script, inputs=inputs_of(args), overwrite=args.force)


def doctor(args: Namespace) -> int:
    from nbpkg.cli.doctor import examine

    exit_code = 0
    for topic, text in examine(args.device):
        indented = text.replace("\n", "\n" + " " * _TOPIC_WIDTH)
        print(topic.ljust(_TOPIC_WIDTH) + indented, flush=True)
        if topic == "unusable":
            exit_code = 1
    return exit_code


def init(args: Namespace) -> int:
    from nbpkg.cli.init import lay_down

    print(*lay_down(args.folder, args.force), sep="\n")
    needed = {"jupyterlab": "jupyterlab", "megatron": "megatron-core", "transformers": "transformers"}
    if missing := [package for module, package in needed.items() if not find_spec(module)]:
        print(f"To run them all: pip install {' '.join(missing)}")
    return 0
