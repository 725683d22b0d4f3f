"""The command line. It parses arguments and hands them on; each command imports what it needs."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import nbpkg
from nbpkg.errors import Error
from nbpkg.runtime.naming import find_object, typed_value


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


def _sweep(args: argparse.Namespace) -> int:
    kernel, implementation = (
        find_object(name) if name and ":" in name else name for name in (args.kernel, args.implementation)
    )
    names = ("device", "seed", "accumulate", "rules", "deterministic", "isolate", "timeout", "resume")
    options = {name: getattr(args, name) for name in names}
    result = nbpkg.sweep(kernel, implementation=implementation, grid=dict(args.grid) or None, **options)
    print(f"Saved {result.save(args.out)}")
    result.assert_ok()
    print(result)
    return 0


def _profile(args: argparse.Namespace) -> int:
    from nbpkg.examples.catalogue import named_model

    model, inputs = named_model(args.model)
    options = {name: getattr(args, name) for name in ("device", "dtype", "repeats", "seed", "operators")}
    result = nbpkg.profile(model, inputs, grid=dict(args.grid) or None, **options)
    print(result, result.table.to_string(index=False), f"Saved {result.save(args.out)}", sep="\n")
    return int(result.meta["interrupted"] or not (result.totals.status == "ok").any())


def _doctor(args: argparse.Namespace) -> int:
    from nbpkg.runtime.doctor import examine

    usable = True
    for topic, finding in examine(args.device):
        print(f"{topic:15}{finding}".replace("\n", "\n" + " " * 15), flush=True)
        usable &= topic != "unusable"
    return int(not usable)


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

    command(_doctor, "check this machine's devices and versions, and try a short profile and sweep")

    add = command(_profile, "measure a model block by block, and save the result")
    add("model", help="a folder, a hub name, an example, or a MODULE:FUNCTION that returns (model, inputs)")
    add("-o", "--out", default="profile.json", help="where to save the result (default profile.json)")
    add("--grid", **many, type=_axis, metavar="AXIS=A,B", help="such as micro_batch=1,2 seq_length=512")
    add("--dtype", help="such as bfloat16; by default the model's own")
    add("--repeats", type=int, help="steps to time; by default 3 to 30")
    add("--seed", type=int, default=0)
    add("--no-operators", dest="operators", action="store_false", help="leave out each block's operators")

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
