"""Explorers and heat maps, on data that is not a notebook's."""

import re
from functools import partial
from html import unescape

import ipywidgets
import numpy as np
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from matplotlib import pyplot

import nbpkg
from nbpkg.results.explorer import Explorer
from tests.model_check.precision.models import Does
from tests.model_check.sweep.test_npu_support import wheel
from tests.results.test_store import SAMPLES

DOUBLE = nbpkg.Kernel(
    "double", inputs=lambda C, N: torch.randn(N, C), reference=lambda x: 2 * x, axes={"C": [1], "N": [2]}
)


def wrong_from_48(x):
    return 2 * x + (x.shape[1] >= 48)


@pytest.fixture(scope="module")
def wide():
    return wide_sweep()


def wide_sweep():
    grid = {"C": list(range(1, 65)), "N": [2], "dtype": ["float32"], "direction": ["forward"]}
    return nbpkg.sweep(DOUBLE, implementation=wrong_from_48, grid=grid, progress=False)


def text(html):
    return " ".join(unescape(re.sub("<style>.*?</style>|<[^>]*>", " ", html)).split())


def shown(explorer, **values):
    for name, value in values.items():
        explorer.controls[name].value = value
    return text(explorer.output.value)


def click(explorer, *typed):
    *fields, button = explorer.children[-2].children
    for field, value in zip(fields, typed, strict=True):
        field.value = value
    button.click()
    assert not button.disabled
    return text(explorer.children[-1].value)


def test_a_heat_map_holds_every_case(wide):
    ax = wide.plot(x="C", y="N")
    cells = [label.get_text() for label in ax.texts if re.fullmatch(r"\d+/\d+", label.get_text())]
    assert cells == ["0/2"] * 23 + ["1/2"] + ["2/2"] * 8
    assert ax.get_xticklabels()[23].get_text() == "47 to 48"
    assert re.findall(r"\d+/\d+", shown(wide.explore(), x="C", y="N")) == cells


def test_a_cell_has_the_colour_that_the_bar_gives_its_share(wide):
    mesh = wide.plot(x="C", y="N").collections[0]
    names = [label.get_text() for label in mesh.colorbar.ax.get_yticklabels()]
    bar = dict(zip(names, mesh.to_rgba(np.array(mesh.colorbar.get_ticks())).tolist(), strict=True))
    (row,) = mesh.to_rgba(mesh.get_array()).tolist()
    assert [row[0], row[23], row[31]] == [bar["none"], bar["up to 50%"], bar["all"]]
    assert len(set(map(tuple, bar.values()))) == len(bar)


def test_a_long_time_in_a_heat_map_has_no_exponent():
    sweep = nbpkg.load(SAMPLES / "v3" / "sweep.json")
    sweep.table["time_ms"] = 1410.0
    assert "1,410" in [label.get_text() for label in sweep.plot(metric="time_ms").texts]


def test_every_failure_can_be_found(wide):
    explorer = wide.explore()
    pages = [shown(explorer, page=page) for page in (1, 2)]
    assert [int(C) for C in re.findall(r"\d+ (\d+) fail ", " ".join(pages))] == list(range(48, 65))
    assert "Page: 3 is out of range. Choose from 1 to 2." in shown(explorer, page=3)
    assert "Page 1 of 1, of 1 row" in shown(explorer, **{"only C": (60,)})


def test_a_loaded_sweep_replays_any_case_when_given_its_kernel(wide, tmp_path):
    loaded = nbpkg.load(wide.save(tmp_path / "wide.json"))
    explorer = loaded.explore(kernel=DOUBLE, implementation=wrong_from_48)
    assert "C=60" in click(explorer, "59")
    assert "Case: 64 is out of range. Choose from 0 to 63." in click(explorer, "64")
    assert "Case: '1,024' is not a number" in click(explorer, "1,024")
    assert "Case: 1.5 is not an integer" in click(explorer, "1.5")


def test_the_case_to_replay_is_one_of_those_listed(wide):
    explorer = wide.explore()
    case = explorer.children[-2].children[0]
    assert case.value == "47"
    for change, listed in [({"page": 2}, "57"), ({"only C": (60,)}, "59"), ({"only C": (3,)}, "")]:
        shown(explorer, **change)
        assert case.value == listed


@pytest.mark.parametrize("sample", sorted((SAMPLES / "v4").glob("*.json")), ids=lambda path: path.stem)
def test_no_menu_goes_blank(sample):
    for menu in nbpkg.load(sample).explore().controls.values():
        if isinstance(menu, ipywidgets.Dropdown):
            menu.index = len(menu.options) - 1
            menu.set_state({"index": 0})  # as the browser does
            assert menu.index == 0 and menu.label


def test_a_model_sweep_is_filtered_by_where_an_npu_would_run_each_call(tmp_path):
    model = Does(lambda _, x: x.sin().tan())
    sweep = nbpkg.sweep_model(model, torch.rand(3), torch_npu=wheel(tmp_path), progress=False)
    listed = shown(sweep.explore(), **{"only npu": ("cpu fallback",)})
    assert "aten.tan" in listed and "aten.sin" not in listed


def test_a_partial_has_the_name_of_its_function():
    def scaled(x, by=2):
        return by * x

    sweep = nbpkg.sweep(DOUBLE, implementation=partial(scaled, by=2), grid={"C": [1]}, progress=False)
    assert "double (scaled) is right" in sweep.verdict.headline
    timing = nbpkg.time_kernel(DOUBLE, [scaled, partial(scaled, by=2.0)], repeats=3, progress=False)
    assert timing.meta["implementations"] == ["scaled", "scaled(by=2.0)"]
    result = nbpkg.precision(torch.nn.Linear(2, 2), torch.ones(2), loss=partial(torch.sum, dim=0))
    assert result.meta["loss"] == "sum"


def test_measuring_keeps_the_operators_and_reports_an_oom(tmp_path):
    model = Does(lambda _, x: torch.empty(2**50) if len(x) == 9 else x.exp())
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), model)
    options = {"loss": torch.sum, "grid": {"batch": [2]}, "repeats": 1, "progress": False}
    profile = nbpkg.profile(model, lambda batch: torch.randn(batch, 8), **options)
    operators, explorer = profile.operators("Linear 0").table, profile.explore()
    assert "Measured" in click(explorer, "2") and "Measured" in click(explorer, "3")
    assert click(explorer, "9").startswith("Out of memory at batch=9. ")
    assert "out of memory" in shown(explorer) and "<img" in explorer.output.value
    assert nbpkg.load(profile.save(tmp_path / "profile.json")).operators("Linear 0").table.equals(operators)


def test_a_point_measured_in_the_explorer_is_in_the_profile_its_plot_and_its_file(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    profile = nbpkg.profile(
        model,
        lambda batch: torch.randn(batch, 8),
        loss=torch.sum,
        grid={"batch": [2]},
        repeats=3,
        progress=False,
    )
    explorer = profile.explore()
    assert "batch: '1,500' is not a number" in click(explorer, "1,500")
    assert "Measured" in click(explorer, "5") and 'alt="time by block"' in explorer.output.value
    shown(explorer, metric="flops")
    assert re.findall('<img alt="(.*?)"', "".join(map(str, explorer.children))) == ["FLOPs by block"]
    assert [label.get_text() for label in profile.plot().get_yticklabels()] == ["2", "5"]
    assert nbpkg.load(profile.save(tmp_path / "profile.json")).totals.batch.tolist() == [2, 5]


@pytest.mark.parametrize(
    ("values", "typed", "meant"),
    [
        (["64", "128"], "256", "256"),
        ([True], "false", False),
        ([torch.float16], "float16", torch.float16),
        ([0.5], "2", 2.0),
    ],
)
def test_a_typed_point_has_the_type_of_its_axis(values, typed, meant):
    got = []

    def batch(value):
        got.append(value)
        return torch.randn(2, 8)

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    explorer = nbpkg.profile(
        model, batch, loss=torch.sum, grid={"value": values}, repeats=2, progress=False
    ).explore()
    assert "Measured" in click(explorer, typed)
    assert repr(got[-1]) == repr(meant)


@pytest.mark.parametrize(
    "values", [[True, 1], [1, 1.0], [None, "None"], [torch.ones(2) + 1e-6, torch.ones(2) + 2e-6]]
)
def test_values_that_a_table_would_merge_are_refused(values):
    kernel = nbpkg.Kernel("k", inputs=lambda a: torch.randn(2), reference=torch.neg, axes={"a": [0.5]})
    for grid in ({"a": values}, [{"a": [value]} for value in values]):
        with pytest.raises(nbpkg.Error, match="cannot tell apart"):
            nbpkg.sweep(kernel, implementation=torch.neg, grid=grid)


def test_a_plan_gives_the_call_for_the_row_under_a_typed_limit():
    plan = nbpkg.load(SAMPLES / "v3" / "plan.json")
    rows = plan.table[plan.table.fits]
    limit = rows.peak_bytes[0] - 1  # one byte too few for the fastest
    best = rows.index[rows.peak_bytes <= limit][0]
    explorer = plan.explore()
    assert f'write_script("tuned.sh", row={best},' in shown(explorer, memory_gib=limit / 2**30)
    assert "Row 0 is 1 B over the limit" in shown(explorer, row=0) and "row=0," in shown(explorer)
    assert f"Row: {len(plan.table)} is out of range" in shown(explorer, row=len(plan.table))


def test_an_interrupt_is_reported_and_a_static_view_states_its_settings():
    def interrupted():
        raise KeyboardInterrupt

    explorer = Explorer(
        "title", lambda **_: [], size=ipywidgets.Dropdown(description="Size", options=[("big", 9)])
    )
    explorer.add_action("Go", interrupted)
    assert click(explorer) == "Interrupted."
    assert "Size: big" in text(explorer._repr_mimebundle_()["text/html"])


@pytest.mark.parametrize("kind", ["profile", "sweep", "audit", "plan", "precision", "operators", "timing"])
def test_a_name_in_place_of_the_axes_gets_a_hint(kind):
    with pytest.raises(nbpkg.Error, match="by keyword"):
        nbpkg.load(SAMPLES / "v3" / f"{kind}.json").plot("activation_bytes")


@pytest.mark.parametrize("sample", sorted((SAMPLES / "v4").glob("*.json")), ids=lambda path: path.stem)
def test_a_notebook_shows_a_plot_once_and_without_text(sample, monkeypatch):
    displayed = []
    monkeypatch.setattr("IPython.display.display", displayed.append)
    formatter = DisplayFormatter()
    ax = nbpkg.load(sample).plot()
    assert type(ax) is pyplot.Axes
    assert formatter.format(ax) == ({}, {}) and displayed == []  # pyplot shows it at the end of the cell
    pyplot.close("all")
    pyplot.figure()  # in a later cell, another figure has its number
    assert formatter.format(ax) == ({}, {}) and displayed == [ax.figure]


def test_a_result_under_a_spreadsheets_name(wide, tmp_path):
    with pytest.warns(UserWarning, match="to_csv"):
        assert nbpkg.load(wide.save(tmp_path / "saved.csv")) == wide
    with pytest.raises(nbpkg.Error, match="to_csv"):
        nbpkg.load(wide.to_csv(tmp_path / "table.csv"))
