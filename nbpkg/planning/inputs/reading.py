"""From a file of either kind to what it asks to train."""

from dataclasses import replace
from typing import Any

from nbpkg.errors import Error, check_count
from nbpkg.planning.inputs.command import launch_flags
from nbpkg.planning.inputs.from_config import config_text, read_config
from nbpkg.planning.inputs.from_script import read_script
from nbpkg.planning.workload import Recipe
from nbpkg.runtime.files import as_path, read_text

MAX_BYTES = 2**18


def read_recipe(
    source: Any, seq_length: int | None = None, vocab_size: int | None = None, old: bool | None = None
) -> Recipe:
    """Returns what a launch script or a config asks to train.

    A config is a config.json, a folder that has one, a hub name or an object. `old` is as in `read_script`.
    """
    for name, value in {"seq_length": seq_length, "vocab_size": vocab_size}.items():
        if value is not None:
            check_count(name, value)
    file = None
    if config := config_text(source):
        name, text = config
    else:
        file = as_path(source)
        if file.is_dir():
            file /= "config.json"
        name, text = file.name, read_text(file, MAX_BYTES).replace("\xa0", " ")
    try:
        if file is None or file.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            return replace(read_config(text, seq_length), name=name)
        recipe = read_script(launch_flags(text), seq_length, vocab_size, old)
        return replace(recipe, name=name, script=file.resolve())
    except (Error, TypeError, ValueError) as error:
        raise Error(f"Cannot plan {name}. {error}") from None
    except RecursionError:
        raise Error(f"Cannot plan {name}. It is nested too deeply.") from None
