"""Keeping the paths of this machine out of whatever may be shared."""

import os
import re
from pathlib import Path

# Embedded data, and a URL that has a host. `file:///home/me` has none, so it is a path.
_KEPT = r"""(?P<kept>base64,[\w+/=]+|\b[a-z]{2,12}://[^\s/~][^\s"'`<>]*)"""
_CANDIDATE = re.compile(
    rf"""{_KEPT} |
    (?: (?<![\w/.~…)\]}}^]) | (?<=://) )  # It does not go on from a word, a relative path or a placeholder,
    (?<![\w.)\]][*+?])                    # nor from a repetition in a regular expression.
    (?: ~ | /[\w.@+%-]+ ) (?: /[\w.@+%-]+ )+
    """,
    re.VERBOSE,
)
_USUAL_ROOT = re.compile(
    r"(home|Users|root|data|datasets?|models?|mnt|media|Volumes|tmp|var|opt|usr|etc|srv|cache|scratch|"
    r"work|workspace|nfs|gpfs|lustre)[\d_-]*"
)
_FILE_NAME = re.compile(r".*\.[A-Za-z]\w*\.?")
_UNIT = re.compile(r".{1,2}|[\d.]+|(sec|step|token|sample|batch|epoch|layer|card|device|rank|count)s?")


def without_paths(text: str) -> str:
    """Cuts each absolute path in `text` down to its last part, and leaves all else as it is."""
    home = Path.home()
    if len(home.parts) > 2:
        text = re.sub(rf"{_KEPT}|{re.escape(str(home))}\b", lambda found: found["kept"] or "~", text)
    return _CANDIDATE.sub(_shortened, text)


def _shortened(found: re.Match[str]) -> str:
    parts = found[0].removeprefix("/").split("/")
    if found["kept"] or not _is_path(parts):
        return found[0]
    return f"…/{parts[-1]}"


def _is_path(parts: list[str]) -> bool:
    """Tells `/data/alice/model`, which may be another machine's, from the `/s/card` of `tokens /s/card`."""
    root = parts[0]
    if root == "~" or _USUAL_ROOT.fullmatch(root) or _FILE_NAME.fullmatch(parts[-1]):
        return True
    if os.path.isdir(f"/{root}"):  # noqa: PTH112 (`Path.is_dir` raises if a name is too long)
        return True
    return len(parts) > 2 and not _UNIT.fullmatch(root)
