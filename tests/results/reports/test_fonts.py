import warnings

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from nbpkg.results import fonts, plots

LABEL = "注意力"


@pytest.fixture
def system_fonts(monkeypatch):
    """The font files of a machine that has only matplotlib's DejaVu."""
    paths = []
    manager = font_manager.fontManager
    monkeypatch.setattr(manager, "ttflist", [font for font in manager.ttflist if "DejaVu" in font.name])
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    fonts._hint_once.cache_clear()
    return paths


def write_font(path):
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "sign"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, LABEL), "sign"))
    builder.setupGlyf({name: TTGlyphPen(None).glyph() for name in (".notdef", "sign")})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "sign": (1000, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Test Hei", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


def warnings_of_plotting(times):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for _ in range(times):
            ax = plots.canvas(None)
            ax.barh([LABEL], [1], label=LABEL)
            plots.finish(ax, LABEL, LABEL, "y", {"device": "cpu", "device_name": "any"}).figure.canvas.draw()
    return [str(each.message) for each in caught]


def test_chinese_labels_use_a_font_that_was_just_installed(system_fonts, tmp_path, caplog):
    system_fonts.append(write_font(tmp_path / "hei.ttf"))
    assert warnings_of_plotting(1) == []
    assert not caplog.text


def test_with_no_font_there_is_one_hint(system_fonts):
    (hint,) = warnings_of_plotting(2)
    assert "fonts-noto-cjk" in hint
