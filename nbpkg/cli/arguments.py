"""The command line. It parses arguments and hands them to a command."""

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from typing import Any

import nbpkg
from nbpkg.cli import commands, recordings
from nbpkg.errors import Error
from nbpkg.results.literals import typed_value

_MANY: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip().isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name.strip(), typed_value(value)


def _axis(text: str) -> tuple[str, list[Any]]:
    name, _ = _setting(text)
    return name, [typed_value(value) for value in text.partition("=")[2].strip("[]").split(",")]


def _variable(text: str) -> tuple[str, str]:
    name, _ = _setting(text)
    return name, text.partition("=")[2]


def _add_script_inputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", **_MANY, type=_variable, metavar="NAME=VALUE", help="variables that a script expects")
    add("--args", metavar="'A B'", help="its positional arguments, in one pair of quotes; or --args='--a b'")


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="npu, cuda or cpu; by default NBPKG_DEVICE, else the best present")


def _report_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_device(parser)
    add("notebook")
    add("-o", "--out", required=True, help="the HTML file, or for a folder of notebooks a folder")
    add(
        "-p",
        "--parameter",
        **_MANY,
        type=_setting,
        metavar="NAME=VALUE",
        help="for the cell tagged `parameters`",
    )
    add("--timeout", type=int, default=3600, help="seconds for one cell (default 3600)")


def _init_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder")


def _profile_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_device(parser)
    add("model", help="a folder, hub name, example or MODULE:FUNCTION; or for a plan, its config or script")
    add("-o", "--out", default="profile.json", help="where to save the result (default profile.json)")
    add("--grid", **_MANY, type=_axis, metavar="AXIS=A,B", help="such as micro_batch=1,2 seq_length=512")
    _add_script_inputs(parser)
    add("--dtype", help="such as bfloat16; by default the model's own")
    add("--repeats", type=int, help="steps to time; by default up to 30, fewer of a slow step")
    add("--seed", type=int, default=0)
    add("--no-operators", dest="operators", action="store_false", help="leave out each block's operators")


def _plan_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="a launch script, which is never run, or a Hugging Face config.json or hub name")
    add("-o", "--out", default="plan.json", help="where to save the result (default plan.json)")
    _add_script_inputs(parser)
    add("--devices", type=int, help="by default the script's")
    add("--memory-gib", type=float, help="what tensors may use of each card; by default 56 on Ascend")
    add(
        "--no-search",
        dest="search",
        action="store_false",
        help="predict the script as it stands, and no more",
    )
    add("--log", metavar="FILE", help="the script's training log, to set beside the prediction")
    add("--card", help="A2 (the default), A3 or H100")
    add("--lora", type=int, metavar="RANK", help="for a config: train only adapters of this rank")
    add("--megatron", metavar="VERSION", help="the one under MindSpeed-LLM, such as 0.8 or 0.12")
    for flag in ("--global-batch", "--seq-length", "--vocab-size"):
        add(flag, type=int)
    add("--dtype")
    add("--profile", metavar="FILE", help="from `nbpkg profile`; without it, times are estimates")
    add("--hardware", **_MANY, type=_setting, metavar="NAME=VALUE", help="such as tflops=376")
    add("--row", type=int, default=0, help="the strategy to give flags for (default 0, the best)")
    add("--write-script", metavar="FILE", help="a copy of the script with that strategy")


def _sweep_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_device(parser)
    add("kernel", help="a built-in's name or MODULE:NAME of a Kernel; or a model, named as for `profile`")
    add("--dtype", help="for a model: what to cast it to")
    add("--autocast", metavar="DTYPE", help="for a model: that of an autocast round its step")
    add("--torch-npu", metavar="WHEEL", help="for a model: where to read which operators an NPU has")
    add(
        "-o",
        "--out",
        default="sweep.json",
        help="where to save (default sweep.json); a kernel's rows go there as they finish",
    )
    add("--implementation", help="a backend's name, or MODULE:FUNCTION")
    add("--grid", **_MANY, type=_axis, metavar="AXIS=A,B", help="by default, the acceptance grid")
    add("--seed", type=int, default=0)
    add("--accumulate", choices=["float32", "input"], default="float32", help="the least precision for sums")
    add("--rules", **_MANY, choices=["assertRtolEqual", "msprobe"], help="other verdicts to show beside ours")
    add("--deterministic", action="store_true", help="fail a case whose two runs differ")
    add("--isolate", action="store_true", help="survive crashes and hangs")
    add("--timeout", type=float, default=300, help="seconds for one isolated case (default 300)")
    add("--resume", metavar="FILE", help="the output of a sweep that was interrupted or killed")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nbpkg", description=(nbpkg.__doc__ or "").partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"nbpkg {nbpkg.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(run.__name__, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=run)
        if run is not commands.doctor:
            subparser.add_argument(
                "--force", action="store_true", help="replace an input, or a file of another kind"
            )
        if run in (commands.profile, commands.plan, commands.sweep, recordings.precision):
            subparser.epilog = (
                "The exit code is 0 if the verdict is a pass, and 1 if it is a fail or inconclusive."
            )
        if run in (commands.profile, commands.sweep, recordings.record, recordings.precision):
            subparser.add_argument(
                "--random-weights", action="store_true", help="build a model from its config alone"
            )
        return subparser

    _report_arguments(
        command(commands.report, "run a notebook, or a folder of them, and write HTML that needs no network")
    )
    _init_arguments(command(commands.init, "lay down the notebooks and their data"))
    _add_device(
        command(
            commands.doctor, "check this machine's devices and versions, and try a short profile and sweep"
        )
    )
    _profile_arguments(command(commands.profile, "measure a model block by block, and save the result"))
    _plan_arguments(command(commands.plan, "rank parallel strategies"))
    recordings.record_arguments(command(recordings.record, "write one step's values at each module's edge"))
    recordings.precision_arguments(command(recordings.precision, "find the first module that goes wrong"))
    _sweep_arguments(command(commands.sweep, "check an operator, or each that a model calls"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal with no ✓ must not cost the result
        sys.stdout.reconfigure(errors="backslashreplace")
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except Error as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
