"""Copy a launch script with one of a plan's strategies, changing as few bytes as possible."""

import difflib
import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from nbpkg.errors import Error
from nbpkg.planning import verdict
from nbpkg.planning.inputs.flags import Flags, newest_name, parse_flags
from nbpkg.planning.inputs.launch import SRUN, FlagUse, Launch, files_read_by, launch_of
from nbpkg.planning.inputs.recipe import script_recipe
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.inputs.shell.text import UNKNOWN, Text, why_unknown
from nbpkg.planning.records import PlanMeta
from nbpkg.results import display
from nbpkg.runtime.files import PathLike, as_path, atomic_write, check_output, decode_text

_DTYPE_FLAGS = {"bfloat16": "bf16", "float16": "fp16"}
_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
_COLOURS = {"+": "#009e7333", "-": "#d55e0033"}
Changes = Mapping[str, str | None]  # a flag's new value: "" for a switch, and None for no flag
Edit = tuple[int, int, str]
Flag = tuple[bool, str]  # whether it is the launcher's, and its name

_BRACKETS = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_ATOM = rf"""\$(?:{_BRACKETS}|{_BRACES}|\[[^\]]*\])|`[^`]*`|[^\s"'\\;&|<>()`]"""
_VALUE = rf"""(?!--)(?:\\?"(?:{_ATOM}|[ (),])+?\\?"|'[^'\n]+'|{_ATOM})+"""  # one word, as it is typed
_GAP = r"""(?:=|["']?(?:[ \t\n]|\\\n)+)"""


class Copy(NamedTuple):
    content: bytes
    notes: list[str]  # what the user must still change by hand


@dataclass(frozen=True, repr=False)
class Difference:
    """What a copy of a script changes, and what the user must still do by hand."""

    name: str
    original: bytes
    copy: bytes
    notes: list[str]

    @property
    def lines(self) -> list[str]:
        """The lines of a unified diff."""
        before, after = (decode_text(each, self.name).splitlines() for each in (self.original, self.copy))
        return list(difflib.unified_diff(before, after, self.name, "copy", n=1, lineterm=""))

    def __repr__(self) -> str:
        return "\n".join([*(self.lines or ["The copy is the same as the original."]), *self.notes])

    def _repr_html_(self) -> str:
        lines = [
            f'<div style="background:{_COLOURS.get(line[0], "none")}">{escape("…" if line[0] == "@" else line)}</div>'
            for line in self.lines[2:]
        ]
        heading, shown = f"The copy is the same as {self.name}.", ""
        if lines:
            heading, shown = f"What the copy changes in {self.name}:", f"<pre>{''.join(lines)}</pre>"
        return display.panel([display.note(escape(heading)), shown, display.bullets(self.notes)])


def difference(
    script: Script, row: pd.Series, dropped: list[str], meta: PlanMeta, was_planned: bool
) -> Difference:
    """Returns the copy for a row. Unless the script `was_planned` as it is, checks that it is for the plan's model."""
    try:
        flags = Flags(launch_of(script).program)
        notes = [] if was_planned else _check_model(script, flags, row, meta)
    except Error as error:
        raise Error(f"Cannot copy {script.path.name}. {error}") from None
    cards_per_node = int(meta["hardware"]["cards_per_node"])
    content, to_do = copy_of(script, _changes(flags, row, dropped, meta), meta["devices"], cards_per_node)
    notes += [*to_do, *verdict.cautions(row, copied=True, if_unfit=True)]
    return Difference(script.path.name, script.content, content, notes)


def check_script_target(
    path: PathLike, script: Script, *, inputs: Iterable[PathLike | None] = (), overwrite: bool = False
) -> None:
    """Refuses a path for a copy of `script`. It needs no plan, so it can run before one is made."""

    def is_script(target: Path) -> bool:
        code = Script.open(target).code
        if target.suffix.lower() in _SCRIPT_SUFFIXES or re.match(r"#!.*\b(ba)?sh\b", code):
            return True
        if target.suffix.lower() in (".yaml", ".yml") and re.search(r"(?m)^parallel *:", code):
            return True
        return difflib.SequenceMatcher(None, code.split(), script.code.split()).quick_ratio() > 0.7  # a copy

    check_output(path, is_script, inputs=[script.path, *files_read_by(script), *inputs], overwrite=overwrite)


def write_copy(path: PathLike, content: bytes, like: Path) -> Path | None:
    """Writes a script with the permissions of another. Returns the backup of any different file at `path`."""
    target, backup = as_path(path).resolve(), None
    with atomic_write(path) as draft:
        draft.write_bytes(content)
        draft.chmod(like.stat().st_mode | stat.S_IWUSR)
        size = target.stat().st_size if target.exists() else 0
        if size and (size != len(content) or target.read_bytes() != content):
            names = (f"{target}.bak{number if number > 1 else ''}" for number in itertools.count(1))
            backup = target.rename(next(name for name in names if not os.path.lexists(name)))
    return backup


def _changes(flags: Flags, row: pd.Series, dropped: list[str], meta: PlanMeta) -> dict[str, str | None]:
    planned = parse_flags(row.strategy_flags)
    changes: dict[str, str | None] = {}
    if not row.current:
        for name, value in flags.strategy_flags().items():
            if name not in planned and (flags.in_effect(name) or value == ""):
                changes[name] = None
        changes |= dict.fromkeys(flag.removeprefix("--") for flag in dropped)
        changes["num-layers"] = str(sum(map(int, row.layers.split(","))))  # without no-op layers
    positions = flags.given.get("max-position-embeddings", "")
    if positions.isdecimal() and int(positions) < meta["seq_length"]:
        changes["max-position-embeddings"] = str(meta["seq_length"])
    changes |= {flag: "" if meta["dtype"] == dtype else None for dtype, flag in _DTYPE_FLAGS.items()}
    for name, value in planned.items():  # a parallel size at its default need not be added
        if name in flags.given or not (name.endswith("parallel-size") and flags.text(name) == value):
            changes[name] = value
    return changes


def _check_model(script: Script, flags: Flags, row: pd.Series, meta: PlanMeta) -> list[str]:
    """Refuses a script for another model. Returns notes on its other differences from the planned one."""
    planned = meta.get("shape") or {"layers": sum(map(int, row.layers.split(",")))}
    stated = {"vocab-size", "padded-vocab-size"} & flags.given.keys()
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
    if meta["options"] and flags.mindspeed != meta["mindspeed"]:
        raise Error("It and the planned script are for different frameworks: MindSpeed-LLM and Megatron-LM.")
    if flags.mindspeed and not meta["mindspeed"] and row.cp > 1:
        raise Error(
            "The plan's context-parallel flags are Megatron-LM's, not MindSpeed-LLM's. Plan the script."
        )
    differing = ", ".join(sorted(set(meta["options"]) ^ set(recipe.options)))
    note = f"The plan was made for other options, so its figures may not hold. They differ in {differing}."
    return [note] if differing else []


def copy_of(script: Script, changes: Changes, devices: int, cards_per_node: int) -> Copy:
    """Returns a script with these changes to its program's flags, and with its launcher set for `devices`.

    Each edit is tested by reading the script again, and kept only if it fixes one flag and breaks no other.
    """
    original = launch = launch_of(script)
    wanted: dict[Flag, str | None] = dict(_command_line(launch))
    typed = {newest_name(name): name for name in launch.program}
    wanted |= {(False, typed.get(newest_name(name), name)): value for name, value in changes.items()}
    per_node = _per_node(launch, devices, cards_per_node)
    counts = _launcher_changes(launch, devices, per_node)
    wanted |= {(True, name): value for name, value in counts.items()}

    copy = script
    while wrong := _wrong(launch, wanted):
        improved = next(_improvements(copy, launch, wanted, wrong), None)
        if improved is None:
            todo = (
                f"no --{name}" if wanted.get((of, name)) is None else f"--{name} {wanted[of, name]}".strip()
                for of, name in wrong
            )
            raise Error(f"{script.path.name} cannot be changed safely. By hand, give it: {', '.join(todo)}.")
        copy, launch = improved
    return Copy(copy.content, list(_manual_steps(script, original, launch, devices, per_node)))


def _command_line(launch: Launch) -> dict[Flag, str]:
    flags = {(True, name): value for name, value in launch.launcher.items()}
    flags |= {(False, name): value for name, value in launch.program.items()}
    return {flag: UNKNOWN if UNKNOWN in value else value for flag, value in flags.items()}


def _wrong(launch: Launch, wanted: Mapping[Flag, str | None]) -> list[Flag]:
    found = _command_line(launch)
    return [flag for flag in {**wanted, **found} if found.get(flag) != wanted.get(flag)]


def _per_node(launch: Launch, devices: int, cards_per_node: int) -> int:
    """Returns how many cards each node gets: as many as the script's nodes have, if it is for several."""
    own = launch.launcher.get(launch.started_by.per_node, "") if launch.started_by else ""
    if own.isdecimal() and int(own) and (int(own) > cards_per_node or (launch.devices or 0) > int(own)):
        cards_per_node = int(own)
    return max(count for count in range(1, cards_per_node + 1) if devices % count == 0)


def _launcher_changes(launch: Launch, devices: int, per_node: int) -> dict[str, str | None]:
    """Returns the new values of the launcher's flags for node and process counts."""
    launcher, given = launch.started_by, launch.launcher
    if launcher is None or launch.devices == devices:
        return {}
    counts: dict[str, str | None] = {launcher.per_node: str(per_node)}
    if launcher.nodes and (
        devices > per_node or launcher.nodes in given or launcher == SRUN or "hostfile" in given
    ):
        counts[launcher.nodes] = str(devices // per_node)
    if launcher.total and (launcher.total in given or not launcher.nodes):
        counts[launcher.total] = str(devices)
    if devices > per_node:
        counts["standalone"] = None
    return counts | {"include": None} if launcher.name == "deepspeed" else counts


def _improvements(
    script: Script, launch: Launch, wanted: Mapping[Flag, str | None], wrong: list[Flag]
) -> Iterator[tuple[Script, Launch]]:
    """Yields the edited scripts that fix a flag, or remove one of its occurrences, and break nothing."""
    # Variables come first, since other flags may be computed from them.
    for kind in (_at_definition, _in_place, _added):
        for flag in wrong[::-1] if kind is _added else wrong:  # each is inserted before the previous one
            for edit in kind(script.code, launch, flag, wanted.get(flag)):
                candidate = script.edited(*edit)
                try:
                    after = launch_of(candidate)
                except Error:
                    continue
                still_wrong = _wrong(after, wanted)
                fewer = len(_occurrences(after, flag)) < len(_occurrences(launch, flag))
                closer = flag not in still_wrong or (fewer and wanted.get(flag) is None)
                fails_more = len(after.faults) > len(launch.faults) or after.exits > launch.exits
                same_launcher = after.started_by == launch.started_by
                if closer and set(still_wrong) <= set(wrong) and same_launcher and not fails_more:
                    yield candidate, after


def _occurrences(launch: Launch, flag: Flag) -> list[FlagUse]:
    of_launcher, name = flag
    flags = launch.launcher_flags if of_launcher else launch.program_flags
    return [each for each in flags if each.name == name]


def _span(code: str, text: Text) -> tuple[int, int] | None:
    """Returns the offsets of a text in the script, if it is there verbatim."""
    start = next((piece.origin for piece in text if piece.string), None)
    if start is None or not code.startswith(text.string, start):
        return None
    return start, start + len(text.string)


def _at_definition(code: str, launch: Launch, flag: Flag, value: str | None) -> Iterator[Edit]:
    """Yields an edit of the value where it is defined, as in `TP=8`."""
    if any(why_unknown(each.word, *each.values) for each in launch.launcher_flags + launch.program_flags):
        return  # reading it again could not show that the unknown values are unchanged
    for given in _occurrences(launch, flag)[-1:]:
        if value and " " not in value and len(given.values) == 1 and (span := _span(code, given.values[0])):
            yield *span, value


def _extents(code: str, given: FlagUse) -> Iterator[tuple[int, int, int]]:
    """Yields the offsets of a flag's start, its value's start and its end, for each way to parse the code there."""
    if not (span := _span(code, given.word)):
        return
    start, end = span
    if given.values or given.missing:
        gap = _GAP if given.word.string.startswith("--") else f"{_GAP}?"
        for count in dict.fromkeys([1, len(given.values) or 1]):
            if found := re.compile(rf"{gap}({_VALUE}(?:[ \t]+{_VALUE}){{{count - 1}}})").match(code, end):
                yield start, *found.span(1)
    else:
        yield start, end, end


def _in_place(code: str, launch: Launch, flag: Flag, value: str | None) -> Iterator[Edit]:
    """Yields edits of a flag where it is given: another value, or its removal."""
    for given in reversed(_occurrences(launch, flag)):
        for start, value_start, end in _extents(code, given):
            if value:
                yield value_start, end, value
            elif value is None:
                yield from _removals(code, start, end)


def _removals(code: str, start: int, end: int) -> Iterator[Edit]:
    """Yields ways to remove a flag, the tidiest first."""
    spans = [(start, end)]
    if code[start - 1] in "\"'":  # it may be an item of an array, in quotes of its own
        spans = [(start - 1, end + 1), (start - 1, end), *spans]
    for first, last in spans:
        before = code[code.rfind("\n", 0, first) + 1 : first]
        after = re.compile(r"[ \t]*(\\\n|\n)?").match(code, last)
        assert after
        if not before.strip() and code.endswith("\\\n", 0, first - len(before)) and after[1] != "\\\n":
            yield len(code[: first - len(before) - 2].rstrip(" \t")), last, ""  # the last line of a command
        if not before.strip() and after[1]:
            yield first - len(before), after.end(), ""
        if before.strip() and before[-1] in " \t":
            yield first - 1, last, ""
        yield first, after.end() - len(after[1] or ""), ""
        yield first, last, ""


def _added(code: str, launch: Launch, flag: Flag, value: str | None) -> Iterator[Edit]:
    """Yields ways to add a flag: beside related ones and in their style, or else at the end, where it wins."""
    of_launcher, name = flag
    if value is None:
        return
    flags = launch.launcher_flags if of_launcher else launch.program_flags
    related = [each for each in flags if re.search("parallel-size|batch.size|per-node", each.name)]
    launcher = launch.started_by.name if launch.started_by else ""
    underscores = sum("_" in each.word.string for each in flags) > len(flags) / 2 and launcher != "srun"
    by_launcher = of_launcher and launcher in ("msrun", "deepspeed")
    new = f"--{name.replace('-', '_') if underscores or by_launcher else name} {value}".strip()
    for given in [*related[:3], *flags[-3:][::-1]]:
        for start, _, end in _extents(code, given):
            indent = code[code.rfind("\n", 0, start) + 1 : start]
            if not indent.strip() and re.compile(r"[ \t]*\n").match(code, end):
                yield end, end, f"\n{indent}{new}"
            if not indent.strip() and re.compile(r"[ \t]*\\?\n").match(code, end):
                yield end, end, f" \\\n{indent}{new}"
            yield end, end, f" {new}"
    if of_launcher and (span := _span(code, launch.launcher_words[0])):
        yield span[1], span[1], f" {new}"
    if not of_launcher and launch.end is not None:
        yield launch.end, launch.end, f" {new}"


def _manual_steps(
    script: Script, original: Launch, copy: Launch, devices: int, per_node: int
) -> Iterator[str]:
    """Yields what the copy could not update."""
    nodes = devices // per_node
    if b"\r" in script.body or script.bom:
        yield "It has Windows line endings or a byte-order mark, like the original. bash needs plain UTF-8 with LF."
    if copy.started_by is None and devices > 1:
        yield f"Its launcher is not a known one. Make it start {devices} processes."
    batches = ("micro-batch-size", "global-batch-size")
    batch_changed = any(original.program.get(name) != copy.program.get(name) for name in batches)
    for number, line in enumerate(script.code.splitlines(), 1):
        shown = ascii(line.strip()[:60])
        if batch_changed and re.search(r'"train_(micro_)?batch_size', line):
            yield f"Line {number} gives DeepSpeed a batch size, which must be the copy's: {shown}."
        if original.devices == devices:
            continue
        visible = re.match(r"[^#]*_VISIBLE_DEVICES=[^\d\s]*(\d+(,\d+)*)", line)
        if re.match(r"#SBATCH\b.*(\s-[NnG]|--(nodes|ntasks|gres|gpus|nodelist))", line):
            yield f"Line {number} was not updated for {nodes} × {per_node} cards: {shown}."
        elif visible and visible[1].count(",") + 1 != per_node:
            yield f"Line {number} was not updated to make {per_node} cards visible: {shown}."
    if nodes > 1 and original.devices != devices and copy.started_by != SRUN:
        yield f"It is for {nodes} nodes. Each needs its own rank and the master address, or a hostfile."
