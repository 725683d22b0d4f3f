"""Getting the JSON of a Hugging Face config that is no file: an object, a dict, or a model's name on the hub."""

import json
import os
import re
from pathlib import PurePath

from nbpkg.errors import Error, describe, require
from nbpkg.runtime.files import read_text

_MAX_HUB_BYTES = 2**20
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def config_text(source: object) -> tuple[str, str] | None:
    """Returns a name and the JSON text of a config object, a dict or a hub name, and None for anything else."""
    if isinstance(source, str):
        return (source, _download(source)) if _is_hub_name(source) else None
    config = source.to_dict() if hasattr(source, "to_dict") else source
    if not isinstance(config, dict):
        return None
    name = PurePath(str(config.get("_name_or_path") or "")).name or str(config.get("model_type") or "config")
    try:
        return name, json.dumps(config, default=str, skipkeys=True)
    except (ValueError, RecursionError) as error:
        raise Error(f"Cannot plan {name}. It cannot be written as JSON: {error}.") from None


def _is_hub_name(source: str) -> bool:
    if not _HUB_NAME.fullmatch(source) or source.lower().endswith((".sh", ".json")):
        return False
    return not os.path.lexists(source)


def _download(name: str) -> str:
    try:
        path = require("huggingface_hub", "huggingface_hub").hf_hub_download(name, "config.json")
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's
        cause = describe(error).splitlines()[0]
        raise Error(
            f"{name} is neither a file nor a model on the Hugging Face hub that can be read from here. {cause}"
        ) from error
    return read_text(path, _MAX_HUB_BYTES)
