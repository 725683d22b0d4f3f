"""A font for Chinese, Japanese and Korean labels, which matplotlib's own fonts lack."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cache

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.text import Text

_CJK = re.compile(r"[\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef]")
_MISSING_GLYPH = r"Glyph \d+ .*(CJK|IDEOGRAPH|FULLWIDTH|HIRAGANA|KATAKANA|HANGUL|BRACKET).* missing from"
_PREFERRED = re.compile(r"Sans (CJK )?(SC|CN)|PingFang SC|YaHei|SimHei|WenQuanYi")
_WEIGHTS = (400, 700)


def cover_cjk(ax: Axes) -> None:
    """Lets the labels of `ax` fall back on an installed font, if they need one."""
    ax.get_xticklabels(), ax.get_yticklabels()  # Ticks get their text only when it is asked for.
    texts = ax.findobj(Text)
    needed = frozenset(_CJK.findall("".join(text.get_text() for text in texts)))
    if not needed:
        return
    family = _family_with(needed)
    if family is None:
        _hint_once()
        warnings.filterwarnings("ignore", _MISSING_GLYPH, UserWarning)
        return
    _fill_in_weights(family)
    for text in texts:
        text.set_fontfamily([*text.get_fontfamily(), family])


@cache
def _hint_once() -> None:
    warnings.warn(
        "No installed font has this plot's Chinese, Japanese or Korean characters, so they show as boxes. "
        "Install one, as with `apt install fonts-noto-cjk`, and plot again.",
        stacklevel=1,
    )


def _family_with(characters: frozenset[str]) -> str | None:
    for font in sorted(_installed(), key=lambda font: (not _PREFERRED.search(font.name), font.name)):
        if font.name.startswith("Last Resort"):  # It has a box for every character.
            continue
        with suppress(OSError, RuntimeError):  # The file is gone, or damaged.
            face = font_manager.get_font(font.fname)
            if all(face.get_char_index(ord(character)) for character in characters):
                return font.name
    return None


def _installed() -> list[font_manager.FontEntry]:
    """Returns matplotlib's fonts, with those that were installed after it made its list."""
    manager = font_manager.fontManager
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with suppress(OSError, RuntimeError):
            manager.addfont(path)
    return manager.ttflist


def _fill_in_weights(family: str) -> None:
    """Registers a font for each weight that its family lacks, or matplotlib logs a line for each label."""
    fonts = font_manager.fontManager.ttflist
    members = [font for font in fonts if font.name == family]
    for weight in _WEIGHTS:
        if all(font.weight != weight for font in members):
            fonts.append(replace(members[0], weight=weight))
