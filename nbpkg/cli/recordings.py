"""`nbpkg record` and `nbpkg precision`: the two ends of a comparison between machines."""

from argparse import ArgumentParser, Namespace
from typing import Any

import nbpkg
from nbpkg.cli.commands import check_out, finish, inputs_of
from nbpkg.errors import Error, describe
from nbpkg.results.literals import typed_value
from nbpkg.runtime.files import check_output


def _step_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a folder, hub name, example or MODULE:FUNCTION")
    add("--device", help="npu, cuda or cpu; by default NBPKG_DEVICE, else the best present")
    add("--dtype", help="such as bfloat16; by default the model's own")
    add("--autocast", help="bfloat16 or float16")
    add("--modules", action="extend", nargs="+", metavar="PATH", help="only these, with all that they hold")
    add(
        "--batch",
        action="extend",
        nargs="+",
        metavar="NAME=VALUE",
        help="such as micro_batch=1 seq_length=32",
    )
    add("--loss", metavar="MODULE:FUNCTION", help="by default the model's own, or the mean of its output")


def record_arguments(parser: ArgumentParser) -> None:
    _step_arguments(parser)
    add = parser.add_argument
    add("-o", "--out", default="recording.safetensors", help="the file (default recording.safetensors)")
    add("--max-gib", type=float, default=2.0, help="the most that it may take (default 2)")


def precision_arguments(parser: ArgumentParser) -> None:
    _step_arguments(parser)
    add = parser.add_argument
    add("--reference", metavar="FILE", help="from `nbpkg record`; by default, float64 on the CPU")
    add("-o", "--out", default="precision.json", help="where to save the result (default precision.json)")


def record(args: Namespace) -> int:
    from nbpkg.model_check.precision.record import is_recording

    check_output(args.out, is_recording, inputs=inputs_of(args), overwrite=args.force)
    path = nbpkg.record(
        *_model_and_batch(args), args.out, max_gib=args.max_gib, overwrite=args.force, **_options(args)
    )
    print(f"Saved {path} ({path.stat().st_size / 2**20:.1f} MiB)")
    return 0


def precision(args: Namespace) -> int:
    check_out(args, "precision")
    result = nbpkg.precision(*_model_and_batch(args), reference=args.reference, **_options(args))
    tables = [
        rows.head(10).drop(columns="reason") for rows in (result.failures, result.undecided) if len(rows)
    ]
    return finish(result, args, *(table.to_string(index=False) for table in tables))


def _options(args: Namespace) -> dict[str, Any]:
    from nbpkg.cli.naming import find_object

    return {
        "device": args.device,
        "dtype": args.dtype,
        "autocast": args.autocast,
        "modules": args.modules,
        "loss": find_object(args.loss) if args.loss else None,
    }


def _model_and_batch(args: Namespace) -> tuple[Any, Any]:
    """Builds both from one seed, so that whatever is random in them is the same at both ends."""
    from nbpkg.cli.naming import named_model
    from nbpkg.runtime.devices import CPU
    from nbpkg.runtime.randomness import seed_everything

    sizes = {}
    for text in args.batch or []:
        name, equals, value = text.partition("=")
        if not equals:
            raise Error(f"--batch expects NAME=VALUE, not {text!r}.")
        sizes[name] = typed_value(value)
    seed_everything(0, CPU)
    model, inputs = named_model(args.model, args.random_weights)
    if not callable(inputs):
        if sizes:
            raise Error(f"{args.model} gives one fixed batch, so --batch cannot change it.")
        return model, inputs
    try:
        return model, inputs(**sizes)
    except TypeError as error:
        raise Error(f"Cannot make a batch for {args.model}: {describe(error)}") from error
