import csv
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbpkg
from nbpkg.loading import KINDS
from nbpkg.results import store

SAMPLES = Path(__file__).parent / "samples"  # as each release saved them: never regenerate one
FILES = sorted(SAMPLES.glob("v*/*.json"))
SWEEP = SAMPLES / "v1" / "sweep.json"


def test_every_kind_has_a_sample():
    assert {path.stem for path in SAMPLES.glob(f"v{store.VERSION}/*.json")} == set(KINDS)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_saved_result_opens_whole(path, tmp_path):
    result, saved = nbpkg.load(path), json.loads(path.read_text())
    assert {key: result.meta[key] for key in saved["meta"]} == saved["meta"]
    for name, columns in saved["tables"].items():
        table = result._tables[name]
        for column in columns:
            values = [None if pd.isna(value) else value for value in table[column["name"]].tolist()]
            assert values == [float(v) if v in ("inf", "-inf") else v for v in column["values"]]
        added = table.drop(columns=[column["name"] for column in columns])
        assert "shard" not in added or (added.pop("shard") == 1).all()  # as for every plan for Megatron
        assert added.isna().all(axis=None)
    again = nbpkg.load(result.save(tmp_path / "again.json"))
    assert again == result
    pd.testing.assert_frame_equal(again.table, result.table)
    assert result.plot().get_xlabel()
    assert "verdict fail" not in result.explore().output.value
    assert len(result.compare(again)) == len(result.table)


def test_the_sweep_of_a_model_is_a_sweep(tmp_path):
    result = nbpkg.load(SAMPLES / "v4" / "sweep.json")
    assert isinstance(result, nbpkg.Sweep) and repr(result).startswith("Sweep [")
    assert json.loads(result.save(tmp_path / "a.json").read_text())["kind"] == "sweep"
    with pytest.raises(nbpkg.Error, match="holds no tensors"):
        result.replay(0)


def test_opening_needs_no_torch():
    program = (
        "import sys, nbpkg\nfor f in sys.argv[1:]: nbpkg.load(f).explore()\nsys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, *FILES], check=True)


_WITHOUT_JUPYTER = """
import sys, torch, nbpkg

model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), torch.randn(4, 8)
results = [
    nbpkg.profile(model, x, loss=torch.sum, repeats=1),
    nbpkg.precision(model, x),
    nbpkg.sweep_model(model, x),
    nbpkg.sweep("rms_norm", grid={}),
    nbpkg.time_kernel("rms_norm", grid={}, repeats=3),
    nbpkg.audit(model, torch.optim.SGD(model.parameters(), 0.1)),
    *map(nbpkg.load, sys.argv[1:]),
]
for number, result in enumerate(results):
    repr(result), result.ok, result.to_csv(f"{number}.csv"), nbpkg.load(result.save(f"{number}.json"))
jupyter = ("IPython", "ipy", "jupyter", "nbformat", "nbclient", "nbconvert", "traitlets", "tqdm.notebook")
sys.exit(" ".join(name for name in sys.modules if name.startswith(jupyter)) or None)
"""


@pytest.mark.slow
def test_measuring_judging_and_saving_import_nothing_of_jupyter(tmp_path):
    subprocess.run([sys.executable, "-c", _WITHOUT_JUPYTER, *FILES], check=True, cwd=tmp_path)


@given(
    st.lists(st.tuples(st.floats(), st.text(), st.none() | st.booleans(), st.integers(0, 2**62)), max_size=3)
)
def test_any_values_come_back(tmp_path_factory, rows):
    result = nbpkg.load(SWEEP)
    for index, row in enumerate(rows):
        for column, value in zip(["time_ms", "message", "deterministic", "N"], row, strict=True):
            result.table.loc[index, column] = value
    assert nbpkg.load(result.save(tmp_path_factory.getbasetemp() / "any.json")) == result


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-200], "cut short"),
        (lambda text: "", "not an nbpkg result"),
        (lambda text: "[" * 10**5, "not an nbpkg result"),
        (lambda text: '{"cells": []}', "some other kind"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 99'), "newer nbpkg"),
        (lambda text: text.replace('"name": "status"', '"name": "state"'), "damaged"),
        (lambda text: text.replace('"name": "time_ms"', '"name": "time"'), "damaged"),
        (lambda text: text.replace('"float64"', '"category"'), "unknown column type"),
    ],
)
def test_other_files_are_refused(change, message, tmp_path):
    (tmp_path / "a.json").write_text(change(SWEEP.read_text()))
    with pytest.raises(nbpkg.Error, match=message):
        nbpkg.load(tmp_path / "a.json")


def test_a_failed_save_keeps_the_earlier_file(tmp_path):
    result = nbpkg.load(SWEEP)
    path = result.save(tmp_path / "a.json")
    result.meta["extra"] = object()
    with pytest.raises(nbpkg.Error, match="JSON cannot"):
        result.save(path)
    assert nbpkg.load(path) == nbpkg.load(SWEEP)
    assert list(tmp_path.iterdir()) == [path]


def test_users_text_stays_text(tmp_path):
    result = nbpkg.load(SWEEP)
    result.table["message"] = "=1+1<script>"
    result.meta["kernel"] = result.meta["implementation"] = "<script>"
    assert "<script>" not in result._repr_html_() + result.explore().output.value
    with result.to_csv(tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert {(row["message"], row["device"]) for row in csv.DictReader(file)} == {("'=1+1<script>", "cpu")}
