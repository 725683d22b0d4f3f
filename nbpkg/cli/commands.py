"""What each command does with its arguments. Each imports what it needs, so that `--help` stays quick."""

import warnings
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import nbpkg
from nbpkg.errors import Error
from nbpkg.runtime.files import as_path, check_writable, same_file

_TOPIC_WIDTH = 15


def _check_output(out: str, *others: str | None) -> None:
    check_writable(out)
    if any(other and same_file(out, other) for other in others):
        raise Error(f"This command already uses {out}. Name another file to write.")


def report(args: Namespace) -> int:
    parameters = dict(args.parameter)
    print(
        nbpkg.report(args.notebook, args.out, parameters=parameters, device=args.device, timeout=args.timeout)
    )
    return 0


def sweep(args: Namespace) -> int:
    from nbpkg.cli.naming import kernel_or_model
    from nbpkg.runtime import ranks

    with ranks.joined(args.device) as device:
        options = {name: getattr(args, name) for name in ("seed", "accumulate", "isolate", "timeout")}
        subject = kernel_or_model(args.kernel)
        sweep_of = _sweep_of_a_model if isinstance(subject, tuple) else _sweep_of_a_kernel
        result = sweep_of(subject, args, device=device, **options)
        if ranks.index() != 0:
            return 0
        print(f"Saved {as_path(args.out)}")
    result.assert_ok()
    print(result)
    return 0


def _refuse_options(args: Namespace, names: tuple[str, ...], subject: str) -> None:
    if given := [name for name in names if getattr(args, name)]:
        raise Error(f"--{given[0].replace('_', '-')} is not for the sweep of a {subject}.")


def _sweep_of_a_kernel(kernel: Any, args: Namespace, **options: Any) -> Any:
    from nbpkg.cli.naming import name_or_object

    _refuse_options(args, ("dtype", "autocast", "torch_npu"), "kernel")
    return nbpkg.sweep(
        kernel,
        implementation=name_or_object(args.implementation),
        grid=dict(args.grid) or None,
        rules=args.rules,
        deterministic=args.deterministic,
        resume=args.resume,
        out=args.out,
        **options,
    )


def _sweep_of_a_model(subject: Any, args: Namespace, **options: Any) -> Any:
    from nbpkg.runtime import ranks

    _refuse_options(args, ("implementation", "grid", "rules", "deterministic", "resume"), "model")
    if ranks.index() == 0:
        _check_output(args.out, args.torch_npu)
    model, inputs = subject
    result = nbpkg.sweep_model(
        model,
        inputs() if callable(inputs) else inputs,
        dtype=args.dtype,
        autocast=args.autocast,
        torch_npu=args.torch_npu,
        **options,
    )
    if ranks.index() == 0:
        result.save(args.out)
    return result


def profile(args: Namespace) -> int:
    from nbpkg.cli.naming import named_model
    from nbpkg.profiling.collectives import measure_collectives
    from nbpkg.runtime import ranks

    for_a_plan = Path(args.model).is_file()
    with ranks.joined(args.device) as device:
        if ranks.index() == 0:
            _check_output(args.out, args.model)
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
            result = nbpkg.profile(*named_model(args.model), grid=dict(args.grid) or None, **options)
        if for_a_plan or ranks.count() > 1:
            result._add_collectives(measure_collectives(device))
        if ranks.index() == 0:
            print(result, result.table.to_string(index=False), f"Saved {result.save(args.out)}", sep="\n")
    measured = (result.totals.status == "ok").any()
    return 0 if measured and not result.meta["interrupted"] else 1


def plan(args: Namespace) -> int:
    _check_output(args.out, args.file, args.profile, args.log)
    if args.write_script:
        _check_output(args.write_script, args.file, args.profile, args.log, args.out)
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
    best, flags = (
        result.table.head(10).drop(columns=["dropped", "warning", "strategy_flags"]).to_string(),
        result.flags(args.row),
    )
    print(
        result,
        best,
        flags,
        *(result._cautions(args.row) if args.row else []),
        f"Saved {result.save(args.out)}",
        sep="\n",
    )
    if args.write_script:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the difference has them
            print(
                result.diff(args.row), f"Saved {result.write_script(args.write_script, args.row)}", sep="\n"
            )
    return 0 if result.table.fits.any() else 1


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

    print(*lay_down(args.folder), sep="\n")
    needed = {"jupyterlab": "jupyterlab", "megatron": "megatron-core", "transformers": "transformers"}
    if missing := [package for module, package in needed.items() if not find_spec(module)]:
        print(f"To run them all: pip install {' '.join(missing)}")
    return 0
