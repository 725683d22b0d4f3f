import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

import nbpkg
from nbpkg.kernels.cases import cases_of
from nbpkg.kernels.testing import _ids

MODULE = """
import torch, nbpkg

def reference(x):
    if len(x) == 36:
        raise ValueError("no answer")
    return 2 * x

def mine(x):
    open(f"ran-{len(x)}", "w").close()
    if len(x) in (34, 35):
        raise (nbpkg.Unsupported("too wide") if len(x) == 34 else ValueError("broke"))
    return x * (3 if len(x) == 33 else 2)

kernel = nbpkg.Kernel("double", inputs=lambda n: torch.randn(n), reference=reference, axes={"n": [32]})
test_double = nbpkg.sweep_tests(kernel, implementation=mine, grid={"n": range(31, 37)})
"""


@pytest.mark.slow
def test_each_case_is_a_test_that_runs_only_if_it_is_chosen(tmp_path):
    (tmp_path / "test_mine.py").write_text(MODULE)
    subprocess.run(
        [sys.executable, "-m", "pytest", "--junitxml=out.xml", "-k", "not n:31"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        timeout=200,
    )
    assert {path.name for path in tmp_path.glob("ran-*")} == {"ran-32", "ran-33", "ran-34", "ran-35"}
    found = {
        case.get("name"): [(each.tag, each.get("message")) for each in case if each.tag != "properties"]
        for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase")
    }
    assert found.pop("test_double[n:32]") == []
    assert '<property name="device" value="cpu"' in (tmp_path / "out.xml").read_text()
    for n, tag, text in [
        (33, "failure", "the output"),
        (34, "skipped", "unsupported: too wide"),
        (35, "failure", "ValueError: broke"),
        (36, "failure", "The reference fails"),
    ]:
        ((outcome, message),) = found[f"test_double[n:{n}]"]
        assert outcome == tag and text in message


def test_ids_hold_nothing_that_differs_between_the_workers_of_xdist():
    axes = {"act": [torch.relu, lambda x: x], "shape": [(2, 3)]}
    kernel = nbpkg.Kernel("act", inputs=lambda: torch.ones(2), reference=abs, axes=axes)
    ids = _ids(cases_of(kernel, {"act": axes["act"], "shape": [(2, 3), (4,)]}))
    assert len(set(ids)) == 4 and ids[0].endswith("-shape:2_3") and "0x" not in "".join(ids)


def test_a_bad_grid_is_refused_when_the_tests_are_collected():
    with pytest.raises(nbpkg.Error, match="Did you mean 'C'"):
        nbpkg.sweep_tests("group_points", grid={"c": [1]})
