"""From a file of either kind to what it asks to train."""

from nbpkg.errors import Error, check_count
from nbpkg.planning.inputs.from_config import read_config
from nbpkg.planning.inputs.from_script import read_script
from nbpkg.planning.workload import Recipe
from nbpkg.runtime.files import PathLike, as_path, read_text

MAX_BYTES = 2**18


def read_recipe(path: PathLike, seq_length: int | None = None, vocab_size: int | None = None) -> Recipe:
    """Returns what a launch script, a config.json or a folder that has one asks to train."""
    for name, value in {"seq_length": seq_length, "vocab_size": vocab_size}.items():
        if value is not None:
            check_count(name, value)
    file = as_path(path)
    if file.is_dir():
        file /= "config.json"
    text = read_text(file, MAX_BYTES).replace("\xa0", " ")
    try:
        if file.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            return read_config(text, seq_length)
        return read_script(text, seq_length, vocab_size)
    except (Error, TypeError, ValueError) as error:
        raise Error(f"Cannot plan {file.name}. {error}") from None
    except RecursionError:
        raise Error(f"Cannot plan {file.name}. It is nested too deeply.") from None
