"""The command line. It parses arguments and hands them on; each command imports what it needs."""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import nbpkg
from nbpkg.errors import Error
from nbpkg.results.literals import typed_value
from nbpkg.runtime.files import same_file


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip().isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name.strip(), typed_value(value)


def _axis(text: str) -> tuple[str, list[Any]]:
    name, _ = _setting(text)
    return name, [typed_value(value) for value in text.partition("=")[2].strip("[]").split(",")]


def _report(args: argparse.Namespace) -> int:
    options = {"parameters": dict(args.parameter), "device": args.device, "timeout": args.timeout}
    print(nbpkg.report(args.notebook, args.out, **options))
    return 0


def _options(args: argparse.Namespace, names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names.split()}


def _spare(out: str, *others: str | None) -> None:
    if any(other and same_file(out, other) for other in others):
        raise Error(f"This command already uses {out}. Name another file to write.")


def _sweep(args: argparse.Namespace) -> int:
    from nbpkg.cli.naming import find_object
    from nbpkg.runtime import ranks

    with ranks.joined(args.device) as device:
        kernel, implementation = (
            find_object(name) if name and ":" in name else name for name in (args.kernel, args.implementation)
        )
        options = _options(args, "seed accumulate rules deterministic isolate timeout resume")
        result = nbpkg.sweep(
            kernel, implementation=implementation, grid=dict(args.grid) or None, device=device, **options
        )
        if ranks.index():
            return 0
        print(f"Saved {result.save(args.out)}")
    result.assert_ok()
    print(result)
    return 0


def _profile(args: argparse.Namespace) -> int:
    from nbpkg.cli.naming import named_model
    from nbpkg.profiling.collectives import measure_collectives
    from nbpkg.runtime import ranks

    _spare(args.out, args.model)
    with ranks.joined(args.device) as device:
        options: dict[str, Any] = _options(args, "dtype repeats seed operators") | {"device": device}
        if for_a_plan := Path(args.model).is_file():
            from nbpkg.planning.measure import profile_layers

            result = profile_layers(args.model, dict(args.grid), **options)
        else:
            result = nbpkg.profile(*named_model(args.model), grid=dict(args.grid) or None, **options)
        if for_a_plan or ranks.count() > 1:
            result._add_collectives(measure_collectives(device))
        if not ranks.index():
            print(result, result.table.to_string(index=False), f"Saved {result.save(args.out)}", sep="\n")
    return int(result.meta["interrupted"] or not (result.totals.status == "ok").any())


def _plan(args: argparse.Namespace) -> int:
    _spare(args.out, args.file, args.profile, args.write_script)
    if args.write_script:
        _spare(args.write_script, args.file, args.profile)
    options = _options(args, "devices memory_gib global_batch seq_length profile dtype vocab_size")
    result = nbpkg.plan(args.file, hardware=dict(args.hardware), **options)
    print(
        result,
        result.table.head(10).to_string(),
        result.flags(args.row),
        f"Saved {result.save(args.out)}",
        sep="\n",
    )
    if args.write_script:
        print(f"Saved {result.write_script(args.write_script, args.row)}")
    return int(not result.table.fits.any())


def _doctor(args: argparse.Namespace) -> int:
    from nbpkg.cli.doctor import examine

    usable = True
    for topic, finding in examine(args.device):
        print(f"{topic:15}{finding}".replace("\n", "\n" + " " * 15), flush=True)
        usable &= topic != "unusable"
    return int(not usable)


def _init(args: argparse.Namespace) -> int:
    from nbpkg.cli.init import lay_down

    print(*lay_down(args.folder), sep="\n")
    needed = {"jupyterlab": "jupyterlab", "megatron": "megatron-core", "transformers": "transformers"}
    if missing := [package for module, package in needed.items() if not find_spec(module)]:
        print(f"To run them all: pip install {' '.join(missing)}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nbpkg", description=(nbpkg.__doc__ or "").partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"nbpkg {nbpkg.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    many: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}

    def command(run: Any, summary: str, device: bool = True) -> Any:
        one = commands.add_parser(
            run.__name__.strip("_"), help=summary, description=summary, allow_abbrev=False
        )
        one.set_defaults(run=run)
        if device:
            one.add_argument(
                "--device", help="npu, cuda or cpu; by default NBPKG_DEVICE, else the best present"
            )
        return one.add_argument

    add = command(_report, "run a notebook, or a folder of them, and write HTML that needs no network")
    add("notebook")
    add("-o", "--out", required=True, help="the HTML file, or for a folder of notebooks a folder")
    add(
        "-p",
        "--parameter",
        **many,
        type=_setting,
        metavar="NAME=VALUE",
        help="for the cell tagged `parameters`",
    )
    add("--timeout", type=int, default=3600, help="seconds for one cell (default 3600)")

    command(_init, "lay down the notebooks and their data", device=False)("folder")
    command(_doctor, "check this machine's devices and versions, and try a short profile and sweep")

    add = command(_profile, "measure a model block by block, and save the result")
    add("model", help="a folder, hub name, example or MODULE:FUNCTION; or for a plan, its config or script")
    add("-o", "--out", default="profile.json", help="where to save the result (default profile.json)")
    add("--grid", **many, type=_axis, metavar="AXIS=A,B", help="such as micro_batch=1,2 seq_length=512")
    add("--dtype", help="such as bfloat16; by default the model's own")
    add("--repeats", type=int, help="steps to time; by default 3 to 30")
    add("--seed", type=int, default=0)
    add("--no-operators", dest="operators", action="store_false", help="leave out each block's operators")

    add = command(_plan, "rank parallel strategies; the exit code is 1 if none fits", device=False)
    add("file", help="a Hugging Face config.json, or a launch script, which is never run")
    add("-o", "--out", default="plan.json", help="where to save the result (default plan.json)")
    add("--devices", type=int, required=True)
    add("--memory-gib", type=float, required=True, help="what tensors may use of each card")
    for flag in ("--global-batch", "--seq-length", "--vocab-size"):
        add(flag, type=int)
    add("--dtype")
    add("--profile", metavar="FILE", help="from `nbpkg profile`; without it, times are estimates")
    add("--hardware", **many, type=_setting, metavar="NAME=VALUE", help="such as tflops=376")
    add("--row", type=int, default=0, help="the strategy to give flags for (default 0, the best)")
    add("--write-script", metavar="FILE", help="a copy of the script with that strategy")

    add = command(_sweep, "check an operator; the exit code is 1 unless it is accepted")
    add("kernel", help="a built-in's name, or MODULE:NAME of a Kernel")
    add("-o", "--out", default="sweep.json", help="where to save the result (default sweep.json)")
    add("--implementation", help="a back end's name, or MODULE:FUNCTION")
    add("--grid", **many, type=_axis, metavar="AXIS=A,B", help="by default, the acceptance grid")
    add("--seed", type=int, default=0)
    add("--accumulate", choices=["float32", "input"], default="float32", help="the least precision for sums")
    add("--rules", **many, choices=["assertRtolEqual", "msprobe"], help="other verdicts to show beside ours")
    add("--deterministic", action="store_true", help="fail a case whose two runs differ")
    add("--isolate", action="store_true", help="survive crashes and hangs")
    add("--timeout", type=float, default=300, help="seconds for one isolated case (default 300)")
    add("--resume", metavar="FILE", help="an interrupted sweep's result")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except Error as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
