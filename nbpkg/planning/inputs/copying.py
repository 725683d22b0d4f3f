"""A copy of a launch script that starts training with other flags, and differs in as few bytes as it can.

Each edit is tried by reading the script again, and kept only if it brings the command line nearer to the wanted one.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nbpkg.errors import Error
from nbpkg.planning.inputs import launchers
from nbpkg.planning.inputs.flags import newest_name
from nbpkg.planning.inputs.launch import Given, Launch, launch_of
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.inputs.shell.text import UNKNOWN, Text, doubt_in, plain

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
    notes: list[str]  # what is left for its user to change


def copy_of(script: Script, changes: Changes, devices: int, cards_per_node: int) -> Copy:
    """Returns a script with these changes to its program's flags, for so many cards."""
    original = launch = launch_of(script)
    wanted: dict[Flag, str | None] = dict(_command_line(launch))
    typed = {newest_name(name): name for name in launch.program}
    wanted |= {(False, typed.get(newest_name(name), name)): value for name, value in changes.items()}
    per_node = _per_node(launch, devices, cards_per_node)
    wanted |= {(True, name): value for name, value in _counts(launch, devices, per_node).items()}

    copy = script
    # What is set once and used in several places comes first, as the others may follow from it.
    while wrong := _wrong(launch, wanted):
        improved = next(_improvements(copy, launch, wanted, wrong), None)
        if improved is None:
            todo = (
                f"no --{name}" if wanted.get((of, name)) is None else f"--{name} {wanted[of, name]}".strip()
                for of, name in wrong
            )
            raise Error(f"{script.path.name} cannot be changed safely. By hand, give it: {', '.join(todo)}.")
        copy, launch = improved
    return Copy(copy.content, list(_left_to_do(script, original, launch, devices, per_node)))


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


def _counts(launch: Launch, devices: int, per_node: int) -> dict[str, str | None]:
    """Returns the changes to the launcher's flags."""
    launcher, given = launch.started_by, launch.launcher
    if launcher is None or launch.devices == devices:
        return {}
    counts: dict[str, str | None] = {launcher.per_node: str(per_node)}
    if launcher.nodes and (
        devices > per_node or launcher.nodes in given or launcher == launchers.SRUN or "hostfile" in given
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
    """Yields the edited scripts that put a flag right, or drop one of its occurrences, and put nothing wrong."""
    for kind in (_at_the_source, _in_place, _added):
        for flag in wrong[::-1] if kind is _added else wrong:  # each is added before the last one that was
            for edit in kind(script.code, launch, flag, wanted.get(flag)):
                candidate = script.edited(*edit)
                try:
                    after = launch_of(candidate)
                except Error:
                    continue
                still_wrong = _wrong(after, wanted)
                fewer = len(_occurrences(after, flag)) < len(_occurrences(launch, flag))
                nearer = flag not in still_wrong or (fewer and wanted.get(flag) is None)
                if nearer and set(still_wrong) <= set(wrong) and _starts_as_surely(after, launch):
                    yield candidate, after


def _starts_as_surely(copy: Launch, original: Launch) -> bool:
    no_new_obstacle = len(copy.faults) <= len(original.faults) and copy.exits <= original.exits
    return no_new_obstacle and copy.started_by == original.started_by


def _occurrences(launch: Launch, flag: Flag) -> list[Given]:
    of_launcher, name = flag
    return [
        each for each in (launch.launcher_flags if of_launcher else launch.program_flags) if each.name == name
    ]


def _span(code: str, text: Text) -> tuple[int, int] | None:
    """Returns where a text stands in the script, if it is there in one piece."""
    start = next((piece.origin for piece in text if piece.text), None)
    return (
        (start, start + len(plain(text)))
        if start is not None and code.startswith(plain(text), start)
        else None
    )


def _at_the_source(code: str, launch: Launch, flag: Flag, value: str | None) -> Iterator[Edit]:
    """Yields the edit of the value where it is typed, as in `TP=8`."""
    if any(doubt_in(each.word, *each.values) for each in launch.launcher_flags + launch.program_flags):
        return  # reading it again could not show that these stay as they are
    for given in _occurrences(launch, flag)[-1:]:
        if value and " " not in value and len(given.values) == 1 and (span := _span(code, given.values[0])):
            yield *span, value


def _extents(code: str, given: Given) -> Iterator[tuple[int, int, int]]:
    """Yields where a flag starts, where its value starts and where that ends, in each way to read the code there."""
    if not (span := _span(code, given.word)):
        return
    start, end = span
    if given.values or given.lacking:
        gap = _GAP if plain(given.word).startswith("--") else f"{_GAP}?"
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
    """Yields ways to take a flag out, the tidiest first."""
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
    """Yields ways to give a flag anew: beside its kin and in their style, or else at the end, where it counts most."""
    of_launcher, name = flag
    if value is None:
        return
    flags = launch.launcher_flags if of_launcher else launch.program_flags
    kin = [
        each
        for each in flags
        if "parallel-size" in each.name or "batch-size" in each.name or "per-node" in each.name
    ]
    underscores = (
        sum("_" in plain(each.word) for each in flags) > len(flags) / 2
        and launch.started_by != launchers.SRUN
    )
    by_launcher = (
        of_launcher and launch.started_by is not None and launch.started_by.name in ("msrun", "deepspeed")
    )
    new = f"--{name.replace('-', '_') if underscores or by_launcher else name} {value}".strip()
    for given in [*kin[:3], *flags[-3:][::-1]]:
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


def _left_to_do(script: Script, original: Launch, copy: Launch, devices: int, per_node: int) -> Iterator[str]:
    nodes = devices // per_node
    if b"\r" in script.body or script.mark:
        yield "It is saved as Windows saves text, like the original. bash needs plain UTF-8, with LF line ends."
    if copy.started_by is None and devices > 1:
        yield f"It has no launcher that we know. Have it start {devices} processes."
    batches = ("micro-batch-size", "global-batch-size")
    batch_changed = any(original.program.get(name) != copy.program.get(name) for name in batches)
    for number, line in enumerate(script.code.splitlines(), 1):
        shown = ascii(line.strip()[:60])
        if batch_changed and re.search(r'"train_(micro_)?batch_size', line):
            yield f"Line {number} gives DeepSpeed a batch size, which must be the copy's: {shown}."
        if original.devices == devices:
            continue
        if re.match(r"#SBATCH\b.*(\s-[NnG]|--(nodes|ntasks|gres|gpus|nodelist))", line):
            yield f"Line {number} was not updated for {nodes} × {per_node} cards: {shown}."
        elif (found := re.match(r"[^#]*_VISIBLE_DEVICES=[^\d\s]*(\d+(,\d+)*)", line)) and found[1].count(
            ","
        ) + 1 < per_node:
            yield f"Line {number} makes fewer than {per_node} cards visible, and was not updated: {shown}."
        elif found and found[1].count(",") + 1 > per_node:
            yield f"Line {number} lists more than the {per_node} cards of each node, and was not updated: {shown}."
    if nodes > 1 and original.devices != devices and copy.started_by != launchers.SRUN:
        yield f"It is for {nodes} nodes. Each needs its own rank and the first one's address, or a host file."
