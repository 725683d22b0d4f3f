"""Every notebook on the simulated NPU. What fails there must be planted by the notebook, or true of an A2."""

import os
import shutil

import nbformat
import pandas as pd
import pytest

import nbpkg
from nbpkg.results.reports import running
from tests.ascend.test_contract import WHEELS
from tests.ascend.test_simulated import ENVIRONMENT, ROOT, needs_simulator
from tests.refresh_notebooks import NOTEBOOKS

# The simulator's clock would never use up a time budget, so the host's is put back.
FIRST_CELL = """
import itertools, time

_clock = time.perf_counter
import tests.ascend.simulator
from nbpkg.results.base import Result as _Result

time.perf_counter, _numbers = _clock, itertools.count()


def _save(cell):
    if isinstance(cell.result, _Result):
        cell.result.save(f"{_folder}/{next(_numbers):02}.json")


get_ipython().events.register("post_run_cell", _save)
"""
JOB = "../data/fine_tune.py gpt2"
SMALLER = {
    "01": {
        "model_options": {"num_layers": 4, "hidden_size": 64},
        "grid": {"micro_batch": [1, 2], "seq_length": [32]},
    },
    "02": {"grid": {"B": [2, 4], "C": [8, 31], "N": [16], "direction": ["backward"]}},
    "03": {"layer_decays": [0.6], "seeds": [0], "epochs": 2},
    "04": {"model_name": "gpt2", "sizes": {"seq_length": 16}},
    "07": {"trusted": JOB, "ported": f"{JOB} --port buggy", "fixed": f"{JOB} --port fixed"},
}
# These two are true: an A2 ignores `approximate`.
TANH_GELU = ["operator == 'aten.gelu.default'", "operator == 'aten.gelu_backward.default'"]
# Each result that a notebook shows, in order, and its faults. Each fault is found, and nothing else is.
EXPECTED = {
    "00": [
        ("Sweep", TANH_GELU),
        ("Precision", []),
        ("Precision", ["module == 'encoder.layer.0.intermediate.dense' and direction == 'forward'"]),
        ("Sweep", ["operator == 'vendor.store.default' and direction == 'forward'", *TANH_GELU]),
    ],
    "01": [("Profile", [])] * 3,
    "02": [
        ("Sweep", []),
        ("Sweep", []),
        ("Sweep", ["C % 8 != 0 and direction == 'backward'"]),
        ("Sweep", []),
        ("Sweep", ["head_dim == 124"]),
        ("Sweep", []),
    ],
    "03": [("Audit", []), ("Audit", ["status == 'left out'"])],
    "04": [("Profile", []), ("Operators", []), ("Profile", [])],
    "05": [
        ("Precision", []),
        ("Precision", ["module == 'model.layers.2.self_attn.q_proj' and direction == 'backward'"]),
        ("Precision", ["module == 'model.rotary_emb'"]),  # true: its buffer is cast to bfloat16
        ("Precision", []),
    ],
    "07": [
        ("RunComparison", ["step == 8 and name == 'transformer.h.2.mlp.act'"]),
        ("Run", []),
        ("RunComparison", []),
    ],
}
ON_A_DEVICE = [
    pytest.param(path, marks=() if path.name.startswith("00") else pytest.mark.outside_ci)
    for path in NOTEBOOKS
    if not path.name.startswith("06")  # a plan runs nothing there
]


def results_of(path, folder):
    shutil.copytree(ROOT / "data", folder / "data")  # so that the notebook writes here
    (folder / "notebooks").mkdir()
    files = {"torch_npu": next(WHEELS.glob("torch_npu-2.13*"), "auto")}
    notebook = running.read_notebook(path)
    running.set_parameters(notebook, files | SMALLER.get(path.name[:2], {}))
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"_folder = {str(folder)!r}{FIRST_CELL}"))
    running.execute(notebook, folder / "notebooks" / path.name, "npu", timeout=900)
    return [nbpkg.load(each) for each in sorted(folder.glob("*.json"))]


def failures(result):
    if isinstance(result, nbpkg.Profile):
        assert set(result.totals.status) == {"ok"} and result.table.flops.sum() > 0
        return result.table[result.table.uncounted != ""]
    if isinstance(result, nbpkg.Audit):
        return result.table[result.table.status == "left out"]
    if isinstance(result, nbpkg.RunComparison):
        return pd.DataFrame([] if result.first_difference is None else [result.first_difference])
    return result.faults if isinstance(result, nbpkg.Run) else result.failures


@needs_simulator
@pytest.mark.slow
@pytest.mark.parametrize("path", ON_A_DEVICE, ids=lambda path: path.stem)
def test_only_planted_and_true_faults_are_found(monkeypatch, tmp_path, path):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)
    results, expected = results_of(path, tmp_path), EXPECTED[path.name[:2]]
    assert [type(result).__name__.removeprefix("Model") for result in results] == [
        kind for kind, _ in expected
    ]
    for result, (kind, faults) in zip(results, expected, strict=True):
        assert len(result.table)
        if kind != "Audit":  # which runs nothing on the device
            assert result.meta["device"] == "npu:0", result
        if kind == "Operators":  # which judges nothing
            continue
        found = failures(result)
        matches = [set(found.query(fault).index) for fault in faults]
        assert all(matches) and set(found.index) == set().union(*matches), result
        assert kind == "Profile" or result.ok == (not faults), result
