"""What the small commands that scripts compute with would print. Each returns None for a use that it does not know."""

import posixpath
import re
from collections.abc import Callable

from nbpkg.planning.inputs.shell import arithmetic

Utility = Callable[[list[str], str], str | None]  # of the arguments, and of standard input


def _escaped(string: str) -> str | None:
    if re.search(r"\\[^nt\\]", string.replace("\\\\", "")):
        return None
    return re.sub(r"\\(.)", lambda found: {"n": "\n", "t": "\t"}.get(found[1], found[1]), string)


def printf(words: list[str], _: str) -> str | None:
    if not words or (form := _escaped(words[0])) is None or re.search(r"%[^sd]", form.replace("%%", "")):
        return None
    values, places = words[1:], re.findall(r"%[sd]", form.replace("%%", ""))
    output = ""
    while True:
        taken = (values + [""] * len(places))[: len(places)]
        if any(
            place == "%d" and not re.fullmatch(r"-?[1-9]\d*|0", each)
            for place, each in zip(places, taken, strict=True)
        ):
            return None
        output += re.sub(r"%[%sd]", lambda found: found[0] if found[0] == "%%" else "%s", form) % tuple(taken)
        values = values[len(places) :]
        if not values or not places:
            return output


def _expr(words: list[str], _: str) -> str | None:
    if not words or not all(re.fullmatch(r"-?[1-9]\d*|0|[-+*/%()]", word) for word in words):
        return None
    return f"{arithmetic.value_of(' '.join(words), int, lambda *_: None)}\n"


def _seq(words: list[str], _: str) -> str | None:
    separator = "\n"
    if words and words[0].startswith("-s"):
        separator, words = (words[0][2:], words[1:]) if words[0][2:] else ("".join(words[1:2]), words[2:])
    if not 1 <= len(words) <= 3 or not all(re.fullmatch(r"-?\d{1,4}", word) for word in words):
        return None
    first, last = int(words[0]) if len(words) > 1 else 1, int(words[-1])
    step = int(words[1]) if len(words) == 3 else 1
    numbers = range(first, last + (1 if step > 0 else -1), step or 1)
    return separator.join(map(str, numbers)) + ("\n" if numbers else "") if step else None


def _dirname(words: list[str], _: str) -> str | None:
    paths = [word for word in words if word != "--"]
    return f"{posixpath.dirname(paths[0].rstrip('/') or paths[0]) or '.'}\n" if len(paths) == 1 else None


def _basename(words: list[str], _: str) -> str | None:
    if len(words) not in (1, 2) or words[0].startswith("-"):
        return None
    return f"{posixpath.basename(words[0].rstrip('/')).removesuffix(''.join(words[1:]))}\n"


def _tr(words: list[str], given: str) -> str | None:
    sets = [_escaped(word) for word in words]
    if len(sets) != 2 or sets[0] is None or sets[1] is None or re.search(r"\[|.-.", f"{sets[0]}\n{sets[1]}"):
        return None
    if sets[0] == "-d":
        return given.translate(dict.fromkeys(map(ord, sets[1])))
    if not sets[1] or (sets[0].startswith("-") and len(sets[0]) > 1):
        return None
    return given.translate(str.maketrans(sets[0], sets[1].ljust(len(sets[0]), sets[1][-1])[: len(sets[0])]))


def _wc(words: list[str], given: str) -> str | None:
    counts = {"-l": given.count("\n"), "-w": len(re.findall(r"[^ \t\n]+", given))}
    return f"{counts[words[0]]}\n" if len(words) == 1 and words[0] in counts else None


def _cut(words: list[str], given: str) -> str | None:
    if not (found := re.fullmatch(r"-d ?(.) -f ?([1-9]\d*)", " ".join(words))) or given.count("\n") != 1:
        return None
    fields = given.rstrip("\n").split(found[1])
    return given if len(fields) == 1 else "".join(fields[int(found[2]) - 1 : int(found[2])]) + "\n"


def _awk(words: list[str], given: str) -> str | None:
    """Knows only how to count a line's fields, as scripts count their visible devices."""
    found = re.fullmatch(r"-F ?([,:;]) \{ ?print NF ?\}", " ".join(words))
    return f"{given.count(found[1]) + 1}\n" if found and given.strip() and given.count("\n") == 1 else None


# The second item says whether it reads standard input.
UTILITIES: dict[str, tuple[Utility, bool]] = {
    "printf": (printf, False),
    "expr": (_expr, False),
    "seq": (_seq, False),
    "dirname": (_dirname, False),
    "basename": (_basename, False),
    "tr": (_tr, True),
    "wc": (_wc, True),
    "cut": (_cut, True),
    "awk": (_awk, True),
}
