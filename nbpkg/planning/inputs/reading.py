"""From a script or a config to what it asks to train."""

import re
from dataclasses import replace
from typing import Any

from nbpkg.errors import Error, check_count
from nbpkg.planning.inputs.command import launch_of
from nbpkg.planning.inputs.config_sources import config_text
from nbpkg.planning.inputs.from_config import read_config
from nbpkg.planning.inputs.from_script import read_script
from nbpkg.planning.inputs.recipe import Recipe
from nbpkg.planning.inputs.script import Arguments, Environment, Script
from nbpkg.runtime.files import as_path, decoded


def read_recipe(
    source: Any,
    seq_length: int | None = None,
    vocab_size: int | None = None,
    old: bool | None = None,
    env: Environment | None = None,
    args: Arguments | None = None,
) -> Recipe:
    """Returns what a launch script or a config asks to train.

    A config is a config.json, a folder that has one, a hub name or an object. `old` is as in `read_script`.
    """
    for name, value in {"seq_length": seq_length, "vocab_size": vocab_size}.items():
        if value is not None:
            check_count(name, value)
    if not (config := config_text(source)):
        file = as_path(source)
        script = Script.open(file / "config.json" if file.is_dir() else file, env, args)
        if script.path.suffix.lower() == ".json" or re.match(r'\s*\{\s*"', script.code):
            config = script.path.name, decoded(script.content, script.path.name).replace("\xa0", " ")
    name = config[0] if config else script.path.name
    try:
        if config:
            return replace(read_config(config[1], seq_length), name=name)
        recipe = read_script(launch_of(script), script.path.parent, seq_length, vocab_size, old)
        return replace(recipe, name=name, script=script)
    except (Error, TypeError, ValueError) as error:
        raise Error(f"Cannot plan {name}. {error}") from None
    except RecursionError:
        raise Error(f"Cannot plan {name}. It is nested too deeply.") from None
