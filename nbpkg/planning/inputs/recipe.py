"""Read a launch script or a Hugging Face config into a Recipe, the planner's input."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from nbpkg.errors import Error, check_count, describe, require
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.inputs.from_config import read_config
from nbpkg.planning.inputs.from_script import is_old_mindspeed, script_vocab_size, script_workload
from nbpkg.planning.inputs.launch import launch_of
from nbpkg.planning.inputs.script import Arguments, Environment, Script
from nbpkg.planning.workload import Workload
from nbpkg.runtime.files import as_path, decode_text, read_text

_MAX_HUB_BYTES = 2**20
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_MODELLED_RECOMPUTE = {"core_attn", "layernorm", "mlp", "moe", "moe_act"}


class Config(NamedTuple):
    """A Hugging Face config."""

    name: str
    text: str  # JSON


@dataclass
class Recipe:
    """What a launch script or a config trains, and what reading it had to assume or leave out."""

    workload: Workload
    name: str = field(default="", compare=False)
    script: Script | None = field(default=None, compare=False)
    flags: Flags | None = None  # the script's
    old: bool = False  # whether the script is for a MindSpeed-LLM on Megatron 0.8 or earlier
    devices: int | None = None  # how many processes its launcher starts
    devices_hint: str = ""  # why that is unknown, as the end of a sentence
    variables: dict[str, str] = field(default_factory=dict)  # the environment variables that it exports
    unmodelled: list[str] = field(default_factory=list)  # options that change the cost a little
    undecided: list[str] = field(default_factory=list)  # options that could change it a lot
    params_exact: bool = True
    assumptions: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # why the training program would reject its command line

    @property
    def options(self) -> list[str]:
        """The script's switches that change what a run costs."""
        given = self.flags.with_cost("modelled", "small", "large", "parameters") if self.flags else []
        values = self.flags.given if self.flags else {}
        return [each for each in given if not values.get(each[2:]) or each == "--schedules-method"]


def read_recipe(
    source: Any,
    seq_length: int | None = None,
    vocab_size: int | None = None,
    old: bool | None = None,
    env: Environment | None = None,
    args: Arguments | None = None,
    defaults: Mapping[str, str] | None = None,
) -> Recipe:
    """Reads a launch script, or a config: a config.json, its folder, a hub name, a config object or a dict.

    `seq_length` and `vocab_size` override the script's. `old` is as in Recipe, and by default is inferred.
    `defaults` has the values of flags that the script may leave out, where its release is known.
    """
    for name, value in {"seq_length": seq_length, "vocab_size": vocab_size}.items():
        if value is not None:
            check_count(name, value)
    source = source if isinstance(source, Script | Config) else open_source(source, env, args)
    with planning(source.name):
        if isinstance(source, Script):
            return script_recipe(source, seq_length, vocab_size, old, defaults)
        workload, assumptions, undecided, exact = read_config(source.text, seq_length)
        return Recipe(workload, source.name, assumptions=assumptions, undecided=undecided, params_exact=exact)


def open_source(
    source: Any, env: Environment | None = None, args: Arguments | None = None
) -> Script | Config:
    """Returns a config, however it is given, and any other file as a Script."""
    if config := _config_json(source):
        return Config(*config)
    file = as_path(source)
    script = Script.open(file / "config.json" if file.is_dir() else file, env, args)
    if script.path.suffix.lower() == ".json" or re.match(r'\s*\{\s*"', script.code):
        return Config(script.name, decode_text(script.content, script.name).replace("\xa0", " "))
    return script


@contextmanager
def planning(name: str) -> Iterator[None]:
    """Turns what goes wrong in reading a recipe into an Error that names it."""
    try:
        yield
    except (Error, TypeError, ValueError) as error:
        raise Error(f"Cannot plan {name}. {error}") from None
    except RecursionError:
        raise Error(f"Cannot plan {name}. It is nested too deeply.") from None


def script_recipe(
    script: Script,
    seq_length: int | None,
    vocab_size: int | None,
    old: bool | None,
    defaults: Mapping[str, str] | None = None,
) -> Recipe:
    """Does what `read_recipe` does, for a script that is already open."""
    launch = launch_of(script)
    flags, assumptions = Flags({**(defaults or {}), **launch.program}), list(launch.assumptions)
    flags.check()
    old = is_old_mindspeed(flags) if old is None else old
    if vocab_size is None:
        vocab_size, assumption = script_vocab_size(flags, script.path.parent)
        assumptions += [assumption] if assumption else []
    workload = script_workload(flags, seq_length, vocab_size)
    if flags.on("lora-r") and not workload.lora:
        assumptions.append("no LoRA, since --lora-r does nothing without --lora-target-modules")
    modules = sorted(set(flags.words("recompute-modules")) - _MODELLED_RECOMPUTE)
    recomputed = [f"--recompute-modules {each}" for each in modules]
    return Recipe(
        workload,
        name=script.path.name,
        script=script,
        flags=flags,
        old=old and flags.mindspeed,
        devices=launch.devices,
        devices_hint=launch.devices_hint,
        variables=launch.variables,
        unmodelled=flags.with_cost("small"),
        undecided=flags.with_cost("large", "parameters") + recomputed,
        params_exact=not flags.with_cost("parameters"),
        assumptions=assumptions,
        faults=launch.faults,
    )


def _config_json(source: object) -> tuple[str, str] | None:
    """Returns the name and the JSON text of a config object, a dict or a hub name, and None for anything else."""
    if isinstance(source, str):
        is_file = source.lower().endswith((".sh", ".json", ".yaml", ".yml")) or os.path.lexists(source)
        return (source, _download(source)) if HUB_NAME.fullmatch(source) and not is_file else None
    config = source.to_dict() if hasattr(source, "to_dict") else source
    if not isinstance(config, dict):
        return None
    name = PurePath(str(config.get("_name_or_path") or "")).name or str(config.get("model_type") or "config")
    try:
        return name, json.dumps(config, default=str, skipkeys=True)
    except (ValueError, RecursionError) as error:
        raise Error(f"Cannot plan {name}. It cannot be written as JSON: {error}.") from None


def _download(name: str) -> str:
    try:
        path = require("huggingface_hub", "huggingface_hub").hf_hub_download(name, "config.json")
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's
        cause = describe(error).splitlines()[0]
        raise Error(
            f"{name} is neither a file nor a model on the Hugging Face hub that can be read from here. {cause}"
        ) from error
    return read_text(path, _MAX_HUB_BYTES)
