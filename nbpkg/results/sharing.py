"""Keeping the paths of this machine out of whatever may be shared."""

import re
from pathlib import Path

_PATH = re.compile(r"base64,[\w+/=]+|(?<![\w/.<~…)\]])(?:~|/[\w.@+-]+)(?:/([\w.@+-]+))+")


def without_paths(text: str) -> str:
    """Cuts each absolute path in `text` down to its last part, for whatever may be shared."""
    if len(Path.home().parts) > 2:
        text = re.sub(rf"{re.escape(str(Path.home()))}\b", "~", text)
    return _PATH.sub(lambda found: f"…/{found[1]}" if found[1] else found[0], text)
