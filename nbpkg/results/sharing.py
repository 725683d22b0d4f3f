"""Redact text that may be shared: credentials in URLs, and user names and folders in paths."""

import os
import re
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

_USER_INFO = re.compile(  # a password may hold a slash, but a port is no password
    r"""(?:(?<=://)|(?<=:\\/\\/)) (?!git@)
    (?: (?: [^\s/?\#"'<>]{1,4096} | [\w.%-]{1,99}:(?!\d+[/?\#])[^\s@"'<>]{1,256} ) @
      | [\w.%-]{1,99}:(?!\d+\b)[^\s/@"'<>]{1,256} (?=\.\.\.|…) )  # cut short, as pandas shows a long cell""",
    re.VERBOSE,
)
_SECRET_VALUE = re.compile(
    r"""( (?:[?&]|&amp;|;(?=password|pwd)|\#(?=access_|id_))
    (?: x-(?:amz|goog)-[\w-]{1,40} | (?:[\w.-]{0,40}[_.-])? (?:sig|auth|authorization|jwt|pwd|pass|key)
      | [\w.-]{0,40} (?:token|secret|passw(?:or)?d|signature|credentials?|(?:api|access|secret)_?key(?:_?id)?)
    ) = ) [^\s&;\#"'`<>)\]]+""",
    re.VERBOSE | re.IGNORECASE,
)
# Embedded data, and a URL that has a host. `file:///home/me` has none, so it is a path.
_EXEMPT = r"""base64,\s?[\w+/=]+(?:\n[\w+/=]{40,})* | \b[a-z][a-z\d]{1,11}://[^\s/~][^\s"'`<>,]*"""
_START = r"""
    (?<![\w/.~…)\]}^]) (?<![\w.)\]+/][*+?])  # not after a word, a relative path, a placeholder or a regex's `+`
    | (?<=://) | (?<=:///) | (?<=-[A-Za-z])(?<!\w-.) | (?<=-isystem)
    | (?<=[\u3000-\u9fff])(?=[A-Z]:|/[a-zA-Z]) | (?<=\.\.)(?=/(?:home|Users)/)  # Chinese has no spaces
    | (?<=\\[nt]) | (?<=[\[;]\dm) | (?<=[\[;]\d\dm)  # after an escape, or a terminal's colour
"""
_WORD = r"[\w.@+%-]+"
_UNIT = r"(?:[mun]?s|it|[\d.]+|(?:sec|step|token|sample|batch|epoch|layer|card|device|rank|count)s?)"
_PROSE = r"(?:and|or|to|in|at|on|is|as|by|for|from|with|into|has|was|not)\b|--?\w"


def _part(slash: str) -> str:
    """Returns the pattern of a folder, which may have a few words unless they read as prose, or of a last part."""
    words = rf"[\w@+%=~'-]+ (?: ,?[ ] (?!{_PROSE}) \(?{_WORD}\)? ){{1,4}} (?={slash}(?!{_UNIT}(?![\w./\\])){_WORD})"
    surname = r"(?: (?<=Users.) | (?<=Users..) | (?<=home.) ) [A-Z]\w+ (?:[ ][A-Z][a-z]+){1,2}\b"
    return rf"{slash} (?: {words} | {surname} | [\w.@+%=~'-]*\w[$]? (?={slash}) | {_WORD} )"


@cache
def _candidates(home: Path) -> re.Pattern[str]:
    posix, windows = _part("/{1,2}"), _part(r"(?:\\{1,2}|/)")
    own = re.escape(str(home)) if len(home.parts) > 2 else "(?!)"
    return re.compile(
        rf"""(?P<exempt>{_EXEMPT}) | (?=[/~\\]|[A-Za-z]:) (?:{_START} | (?<=/)(?=[A-Z]:)) (?:
            (?P<home>{own}) (?![\w-]) (?:{posix})*
            | (?: ~(?:[a-z][\w.-]*)? | /{_WORD} ) (?:{posix})+
            | (?P<drive> [A-Za-z]: | (?<!\\)\\{{2,4}}\w[\w.-]{{2,}} ) (?:{windows})+
        )""",
        re.VERBOSE,
    )


_USUAL_ROOT = re.compile(
    r"(home|Users|root|data|datasets?|models?|mnt|media|Volumes|tmp|var|opt|usr|etc|srv|cache|scratch|"
    r"work|workspace|nfs|gpfs|lustre)[\d_-]*"
)
_HOMES = re.compile(r"(home|users)\d*", re.IGNORECASE)
_FILE_NAME = re.compile(r".+\.[A-Za-z]\w*")


def redact(value: Any) -> Any:
    """Masks credentials in URLs and cuts absolute paths to their last part, in text or in lists and dicts of it."""
    if isinstance(value, Mapping):
        return {redact_label(key): redact(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [redact(each) for each in value]
    if not isinstance(value, str) or not re.search(r"[/\\=]", value):
        return value
    masked = _SECRET_VALUE.sub(r"\1***", _USER_INFO.sub("***@", value))
    return _candidates(Path.home()).sub(_shortened, masked)


def redact_label(value: Any) -> Any:
    """Redacts a value that identifies a row, such as an axis value. A checksum keeps distinct values distinct."""
    if not isinstance(value, str) or (shared := redact(value)) == value:
        return value
    return f"{shared} #{zlib.crc32(value.encode(errors='replace')):08x}"


def _shortened(found: re.Match[str]) -> str:
    path = found[0].rstrip(".")
    parts, full_stop = re.split(r"[/\\]+", path.strip("/\\")), found[0][len(path) :]
    if found["exempt"] or not (found["home"] or _is_path(parts, found["drive"])):
        return found[0]
    if path == found["home"] or parts[-1] == Path.home().name or _HOMES.fullmatch(parts[-2]):
        return "~" + full_stop
    return f"…/{parts[-1]}{full_stop}"


def _is_path(parts: list[str], drive: str | None) -> bool:
    """Tells `/data/alice/model`, which may be another machine's, from the `/s/card` of `tokens /s/card`."""
    root = parts[0]
    if len(parts) < 2:
        return False
    if root == "~" or _USUAL_ROOT.fullmatch(parts[bool(drive)]) or _FILE_NAME.fullmatch(parts[-1]):
        return True
    if drive:  # and not "Q:\nWhy\nA", a regex or LaTeX
        is_escaped = all(part[0] in "nrt" or len(part) == 1 for part in parts[1:])
        return any(map(_HOMES.fullmatch, parts)) or (bool(re.fullmatch("[A-Z]:", drive)) and not is_escaped)
    if os.path.isdir(f"/{root}"):  # noqa: PTH112 (`Path.is_dir` raises if a name is too long)
        return True
    return len(parts) > 2 and not re.fullmatch(f"..?|{_UNIT}", root)
