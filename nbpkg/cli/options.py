"""The command line's options. Each is named after the keyword argument that it is passed to."""

import argparse
from collections.abc import Callable
from typing import Any

import nbpkg
from nbpkg.results.literals import typed_value

_LIST: dict[str, Any] = {"action": "extend", "nargs": "+"}
_MODEL = "a folder, hub name, example or MODULE:FUNCTION"
_EXIT_CODE = "The exit code is 0 if the verdict is a pass, and 1 if it is a fail or inconclusive."


def _values(text: str) -> list[Any]:
    return [typed_value(value) for value in text.strip("[]").split(",")]


def _mapping(convert: Callable[[str], Any] = typed_value, metavar: str = "NAME=VALUE") -> dict[str, Any]:
    """Returns the settings of an option that collects NAME=VALUE words in a dict."""

    class Collect(argparse.Action):
        def __call__(self, _: Any, args: argparse.Namespace, words: Any, flag: str | None = None) -> None:
            found = getattr(args, self.dest) or {}
            for word in words:
                name, equals, value = word.partition("=")
                if not equals or not name.strip().isidentifier():
                    raise argparse.ArgumentError(self, f"expected NAME=VALUE, not {word!r}")
                found[name.strip()] = convert(value)
            setattr(args, self.dest, found)

    return {"action": Collect, "nargs": "+", "metavar": metavar}


def _force(parser: argparse.ArgumentParser) -> None:
    text = "replace an input, or a file of another kind"
    parser.add_argument("--force", dest="overwrite", action="store_true", help=text)


def _output(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("-o", "--out", default=default, help=f"where to save the result (default {default})")
    _force(parser)


def _device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="npu, cuda or cpu; by default NBPKG_DEVICE, else the best present")


def _model_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options that every command with a model takes."""
    _device(parser)
    add = parser.add_argument_group("model options").add_argument
    add("--dtype", help="what to cast the model to, such as bfloat16; by default its own dtype")
    add("--autocast", metavar="DTYPE", help="run forward under autocast, in bfloat16 or float16")
    add("--batch", **_mapping(), help="the batch's sizes, such as micro_batch=1 seq_length=32")
    add("--loss", metavar="MODULE:FUNCTION", help="by default the model's own, or one made from its output")
    add("--random-weights", action="store_true", help="build the model from its config alone")


def _script_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("launch script options").add_argument
    add("--env", **_mapping(str), help="variables that the script expects")
    add("--args", metavar="'A B'", help="its positional arguments, in one pair of quotes; or --args='--a b'")


def _report(parser: argparse.ArgumentParser) -> None:
    """run a notebook, or a folder of them, and write HTML that needs no network"""
    add = parser.add_argument
    add("notebook")
    add("-o", "--out", required=True, help="the HTML file, or for a folder of notebooks a folder")
    _force(parser)
    _device(parser)
    add("-p", "--parameter", dest="parameters", **_mapping(), help="for the cell tagged `parameters`")
    add("--timeout", type=int, default=3600, help="seconds for one cell (default 3600)")


def _init(parser: argparse.ArgumentParser) -> None:
    """copy the notebooks and their data into a folder"""
    parser.add_argument("folder")
    _force(parser)


def _doctor(parser: argparse.ArgumentParser) -> None:
    """check this machine's devices and versions, and try a short profile and sweep"""
    _device(parser)


def _profile(parser: argparse.ArgumentParser) -> None:
    """measure a model block by block, and save the result"""
    add = parser.add_argument
    add("model", help=f"{_MODEL}; or for a plan, its config or launch script")
    _output(parser, "profile.json")
    _model_options(parser)
    _script_options(parser)
    add("--grid", **_mapping(_values, "AXIS=A,B"), help="such as micro_batch=1,2 seq_length=512")
    add("--repeats", type=int, help="steps to time; by default up to 30, fewer of a slow step")
    add("--seed", type=int, default=0)
    add("--no-operators", dest="operators", action="store_false", help="leave out each block's operators")


def _plan(parser: argparse.ArgumentParser) -> None:
    """rank parallel strategies"""
    add = parser.add_argument
    add(
        "file",
        help="a launch script, which is never run, an FSDP2 YAML, or a Hugging Face config.json or hub name",
    )
    _output(parser, "plan.json")
    _script_options(parser)
    add("--backend", choices=["megatron", "fsdp2"], help="by default the script's, and megatron for a config")
    add("--model", metavar="CONFIG", help="for an FSDP2 recipe whose model is not on this machine")
    add("--devices", type=int, help="by default the script's")
    add("--memory-gib", type=float, help="what tensors may use of each card; by default 56 on Ascend")
    add("--no-search", dest="search", action="store_false", help="predict only the script's own strategy")
    add("--log", metavar="FILE", help="the script's training log, to compare with the prediction")
    add("--card", help="A2 (the default), A3, H100, or a variant such as A2-313T-64G")
    add("--lora", type=int, metavar="RANK", help="for a config: train only adapters of this rank")
    add("--megatron", metavar="VERSION", help="the one under MindSpeed-LLM, such as 0.8 or 0.12")
    for flag in ("--global-batch", "--seq-length", "--vocab-size"):
        add(flag, type=int)
    add("--sample-length", type=int, help="the mean tokens of a sample, if they are packed or not padded")
    add("--dtype")
    add("--profile", metavar="FILE", help="from `nbpkg profile`; without it, times are estimates")
    add("--hardware", **_mapping(), help="such as tflops=376")
    add("--row", type=int, default=0, help="the strategy to give flags for (default 0, the best)")
    add("--write-script", metavar="FILE", help="a copy of the script with that strategy")


def _record(parser: argparse.ArgumentParser) -> None:
    """save each module's inputs, outputs and gradients in one step, for `precision` on another machine"""
    add = parser.add_argument
    add("model", help=_MODEL)
    _output(parser, "recording.safetensors")
    _model_options(parser)
    add("--modules", **_LIST, metavar="PATH", help="only these and their submodules")
    add("--max-gib", type=float, help="the largest file to write (by default, the free disk)")


def _precision(parser: argparse.ArgumentParser) -> None:
    """find the first module that goes wrong"""
    add = parser.add_argument
    add("model", help=_MODEL)
    _output(parser, "precision.json")
    _model_options(parser)
    add("--modules", **_LIST, metavar="PATH", help="only these and their submodules")
    add("--reference", metavar="FILE", help="from `nbpkg record`; by default, float64 on the CPU")


def _sweep(parser: argparse.ArgumentParser) -> None:
    """check an operator, or every operator that a model calls"""
    add = parser.add_argument
    add("kernel", help=f"a built-in's name or MODULE:NAME of a Kernel; or a model: {_MODEL}")
    _output(parser, "sweep.json")
    _model_options(parser)
    add("--torch-npu", metavar="WHEEL", help="for a model: lists an NPU's operators; auto downloads one")
    add("--seed", type=int, default=0)
    add("--accumulate", choices=["float32", "input"], default="float32", help="the least precision for sums")
    add("--isolate", action="store_true", help="survive crashes and hangs")
    add("--timeout", type=float, default=300, help="seconds for one isolated case (default 300)")
    add = parser.add_argument_group("kernel options").add_argument
    add("--implementation", help="a backend's name, or MODULE:FUNCTION")
    add("--grid", **_mapping(_values, "AXIS=A,B"), help="by default, the acceptance grid")
    add("--rules", **_LIST, choices=["assertRtolEqual", "msprobe"], help="other verdicts to show beside ours")
    add("--deterministic", action="store_true", help="fail a case whose two runs differ")
    add("--resume", metavar="FILE", help="the output of a sweep that was interrupted or killed")


def _watch(parser: argparse.ArgumentParser) -> None:
    """run a training command unchanged, and record each step for `nbpkg.load` and `nbpkg.compare_runs`"""
    add = parser.add_argument
    add("-o", "--out", required=True, metavar="FOLDER", help="where to write the run")
    add(
        "--at",
        **_LIST,
        type=int,
        default=[],
        metavar="STEP",
        help="optimizer steps, from 0, to run checks at",
    )
    add(
        "--check",
        **_LIST,
        default=[],
        metavar="NAME",
        help="profile, sweep_model, precision, record or audit",
    )
    add("job", nargs="+", metavar="-- COMMAND", help="such as: -- torchrun --nproc_per_node 8 train.py")


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser. Each function above adds one command's options, and its docstring is the command's help."""
    parser = argparse.ArgumentParser("nbpkg", description=(nbpkg.__doc__ or "").partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"nbpkg {nbpkg.__version__}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for add_options in (_report, _init, _doctor, _profile, _plan, _record, _precision, _sweep, _watch):
        name, summary = add_options.__name__.lstrip("_"), add_options.__doc__
        epilog = _EXIT_CODE if name in ("profile", "plan", "precision", "sweep") else None
        add_options(
            commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        )
    return parser
