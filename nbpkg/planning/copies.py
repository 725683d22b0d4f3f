"""A copy of a launch script with one of a plan's strategies, and how it differs from the original."""

import difflib
import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from itertools import count
from pathlib import Path

import pandas as pd

from nbpkg.errors import Error
from nbpkg.planning import verdict
from nbpkg.planning.inputs.copying import copy_of
from nbpkg.planning.inputs.flags import Flags, parse_flags
from nbpkg.planning.inputs.launch import files_read_by, launch_of
from nbpkg.planning.inputs.recipe import script_recipe
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.records import FullMeta
from nbpkg.results import display
from nbpkg.runtime.files import PathLike, as_path, check_output, decoded, replacing

_DTYPE_FLAGS = {"bfloat16": "bf16", "float16": "fp16"}
_COLOURS = {"+": "#009e7333", "-": "#d55e0033"}


@dataclass(frozen=True, repr=False)
class Difference:
    """What a copy of a script changes, and what it leaves for its user to do."""

    name: str
    original: bytes
    copy: bytes
    notes: list[str]

    @property
    def lines(self) -> list[str]:
        """The lines of a unified diff."""
        before, after = (decoded(each, self.name).splitlines() for each in (self.original, self.copy))
        return list(difflib.unified_diff(before, after, self.name, "copy", n=1, lineterm=""))

    def __repr__(self) -> str:
        return "\n".join([*(self.lines or ["The copy is the same as the original."]), *self.notes])

    def _repr_html_(self) -> str:
        lines = [
            f'<div style="background:{_COLOURS.get(line[0], "none")}">{escape("…" if line[0] == "@" else line)}</div>'
            for line in self.lines[2:]
        ]
        heading = (
            f"What the copy changes in {self.name}:" if lines else f"The copy is the same as {self.name}."
        )
        shown = f"<pre>{''.join(lines)}</pre>" if lines else ""
        return display.panel([display.note(escape(heading)), shown, display.bullets(self.notes)])


def difference(
    script: Script, row: pd.Series, dropped: list[str], meta: FullMeta, was_planned: bool
) -> Difference:
    """Returns the copy of a script for a row. Unless it `was_planned` as it is now, it is held to the plan's model."""
    try:
        flags = Flags(launch_of(script).program)
        notes = [] if was_planned else _check_model(script, row, meta)
    except Error as error:
        raise Error(f"Cannot copy {script.path.name}. {error}") from None
    cards_per_node = int(meta["hardware"]["cards_per_node"])
    content, to_do = copy_of(script, _changes(flags, row, dropped, meta), meta["devices"], cards_per_node)
    return Difference(
        script.path.name, script.content, content, [*notes, *to_do, *verdict.cautions(row, copied=True)]
    )


def check_script_target(
    path: PathLike, script: Script, *, inputs: Iterable[PathLike | None] = (), overwrite: bool = False
) -> None:
    """Refuses a path for a copy of `script`. It needs no plan, so it can run before one is made."""

    def is_script(target: Path) -> bool:
        code = Script.open(target).code
        if target.suffix.lower() in (".sh", ".bash", ".slurm", ".sbatch") or re.match(
            r"#!.*\b(ba)?sh\b", code
        ):
            return True
        return difflib.SequenceMatcher(None, code.split(), script.code.split()).quick_ratio() > 0.7  # a copy

    check_output(path, is_script, inputs=[script.path, *files_read_by(script), *inputs], overwrite=overwrite)


def write_copy(path: PathLike, content: bytes, like: Path) -> Path | None:
    """Writes a script with the permissions of another. Returns where a different file at `path` is kept."""
    target, backup = as_path(path).resolve(), None
    with replacing(path) as draft:
        draft.write_bytes(content)
        draft.chmod(like.stat().st_mode | stat.S_IWUSR)
        size = target.stat().st_size if target.exists() else 0
        if size and (size != len(content) or target.read_bytes() != content):
            names = (f"{target}.bak{number if number > 1 else ''}" for number in count(1))
            backup = target.rename(next(name for name in names if not os.path.lexists(name)))
    return backup


def _changes(flags: Flags, row: pd.Series, dropped: list[str], meta: FullMeta) -> dict[str, str | None]:
    planned = parse_flags(row.strategy_flags)
    changes: dict[str, str | None] = {}
    if not row.current:
        others = flags.with_strategy({}).given
        for name, value in flags.given.items():
            if name not in others and name not in planned and (flags.in_effect(name) or value == ""):
                changes[name] = None
        changes |= dict.fromkeys(flag.removeprefix("--") for flag in dropped)
        changes["num-layers"] = str(sum(map(int, row.layers.split(","))))  # with no empty ones
    positions = flags.given.get("max-position-embeddings", "")
    if positions.isdecimal() and int(positions) < meta["seq_length"]:
        changes["max-position-embeddings"] = str(meta["seq_length"])
    changes |= {flag: "" if meta["dtype"] == dtype else None for dtype, flag in _DTYPE_FLAGS.items()}
    # A flag that the script leaves at a default, which is the plan's value too, need not be added.
    return changes | {
        name: value
        for name, value in planned.items()
        if name in flags.given or not _is_default(flags, name, value)
    }


def _is_default(flags: Flags, name: str, value: str) -> bool:
    return name.endswith("parallel-size") and flags.text(name) == value


def _check_model(script: Script, row: pd.Series, meta: FullMeta) -> list[str]:
    """Refuses a script for another model. Returns notes on what else sets it apart from the one that was planned."""
    planned = meta.get("shape") or {"layers": sum(map(int, row.layers.split(",")))}
    launch = launch_of(script)
    stated = {"vocab-size", "padded-vocab-size"} & launch.program.keys()
    recipe = script_recipe(script, meta["seq_length"], None if stated else planned.get("vocab", 1), None)
    found = recipe.workload.shape
    for name, value in planned.items():
        padded = name == "vocab" and abs(found[name] - value) < max(0.02 * value, 1024)
        if found[name] != value and not padded:
            raise Error(
                f"It is for another model than the plan's: its `{name}` is {found[name]}, and not {value}."
            )
    if not meta.get("shape"):
        return ["This plan was saved without its model's sizes, so only the number of layers was compared."]
    assert recipe.flags
    if meta["options"] and recipe.flags.mindspeed != meta["mindspeed"]:
        raise Error("One of it and the planned script is for MindSpeed-LLM, and the other for Megatron-LM.")
    notes = []
    if recipe.flags.mindspeed and not meta["mindspeed"] and row.cp > 1:
        raise Error(
            "The plan spells context parallelism for Megatron-LM, and it is for MindSpeed-LLM. Plan the script itself."
        )
    if differing := sorted(set(meta["options"]) ^ set(recipe.options)):
        notes.append(
            f"The plan was made for other options, so its figures may not hold. They differ in {', '.join(differing)}."
        )
    return notes
