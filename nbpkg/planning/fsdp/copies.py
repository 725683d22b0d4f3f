"""Copy MindSpeed-LLM's FSDP2 YAML file, or its launch script, with one of a plan's strategies."""

import re
from typing import Any

import pandas as pd
import yaml

from nbpkg.errors import Error
from nbpkg.planning import verdict
from nbpkg.planning.copies import Difference, copy_of
from nbpkg.planning.fsdp.settings import SHARD, read_settings
from nbpkg.planning.inputs.flags import parse_flags
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.records import PlanMeta
from nbpkg.runtime.files import decode_text, read_bytes


def difference(script: Script, row: pd.Series, meta: PlanMeta, as_yaml: bool) -> Difference:
    """Returns the copy for a row. With `as_yaml`, it is of the file that a script names, and not of the script."""
    settings, planned = read_settings(script), parse_flags(row.strategy_flags)
    if not settings.is_mindspeed:
        raise Error(f"Cannot copy {script.path.name}. It is not in MindSpeed-LLM's FSDP2 format.")
    notes = verdict.cautions(row, copied=True, if_unfit=True)
    if differing := ", ".join(sorted(set(meta["options"]) ^ set(settings.options))):
        notes.append(f"The plan was made for other settings, so its figures may not hold: {differing}.")
    changes = {name: value for name, value in planned.items() if str(settings[name]) != value}
    if settings.launch and not (as_yaml and settings.yaml):
        content, to_do = copy_of(script, changes, meta["devices"], int(meta["hardware"]["cards_per_node"]))
        return Difference(script.path.name, script.content, content, [*to_do, *notes])
    assert settings.yaml
    flags = settings.launch.program if settings.launch else {}
    if overriding := [f"--{name}" for name in changes if name in flags]:
        notes.append(f"Remove {', '.join(overriding)} from {script.path.name}: flags override the YAML file.")
    if SHARD in changes:
        notes.append(f"Launch it on {meta['devices']} cards.")
    original = read_bytes(settings.yaml, 2**20)
    text = decode_text(original, settings.yaml)
    for name in [name for name in planned if name in changes or name in flags]:
        text = _with_value(text, name, planned[name])
    return Difference(settings.yaml.name, original, text.encode(), notes)


def _with_value(text: str, name: str, value: str) -> str:
    """Returns YAML with `section.key` set. Comments and layout stay, and reading it again proves the edit."""

    def child(node: Any, wanted: str) -> Any:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        return next((each for key, each in pairs if key.value == wanted), None)

    section, key = name.split(".")
    line_end = "\r\n" if "\r\n" in text else "\n"
    try:
        keys, expected = child(yaml.compose(text), section), yaml.safe_load(text)
        expected[section] = {**(expected.get(section) or {}), key: yaml.safe_load(value)}
        if old := child(keys, key):
            edited = f"{text[: old.start_mark.index].rstrip(' ')} {value}{text[old.end_mark.index :]}"
        elif isinstance(keys, yaml.MappingNode) and keys.value:
            first = keys.value[0][0].start_mark
            gap = ", " if keys.flow_style else line_end + " " * first.column
            edited = f"{text[: first.index]}{key}: {value}{gap}{text[first.index :]}"
        else:
            rest = re.sub(rf"(?m)^{section} *:[^\n]*\n?", "", text).rstrip()
            edited = line_end.join([rest, f"{section}:", f"  {key}: {value}", ""])
        if yaml.safe_load(edited) == expected:
            return edited
    except (yaml.YAMLError, TypeError):
        pass
    raise Error(f"The YAML file cannot be changed safely. By hand, set {name} to {value}.")
