"""`write_script` destroys nothing."""

import warnings

import pytest

import nbpkg
from nbpkg.planning.copies import check_script_target
from nbpkg.planning.inputs.script import Script
from tests.planning.files import llama

FILES = {
    "env.sh": "source ./inner.sh\n",
    "inner.sh": "A=1\n",
    "set_env.sh": "B=1\n",  # which is taken to set no flags, and is not read
    "log.sh": " iteration 1/ 9 | elapsed time per iteration (ms): 800 |\n",
    "train.py": "#!/usr/bin/env python\nprint(1)\n",
    "config.json": "{}",
}


@pytest.fixture
def plan(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    path = llama(tmp_path, "--num-layers 4", cards=2, gbs=2)
    path.write_text(f"source env.sh\nsource {tmp_path}/set_env.sh\n{path.read_text()}")
    return nbpkg.plan(path, search=False, log=tmp_path / "log.sh")


@pytest.mark.parametrize("name", ["run.sh", *FILES])
def test_inputs_and_files_of_other_kinds_are_replaced_only_when_told(plan, tmp_path, name):
    target = tmp_path / name
    before = target.read_bytes()
    with pytest.raises(nbpkg.Error, match="overwrite=True"):
        plan.write_script(target)
    with pytest.raises(nbpkg.Error, match="overwrite=True"):
        check_script_target(target, Script.open(tmp_path / "run.sh"), inputs=[tmp_path / "log.sh"])
    assert target.read_bytes() == before
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert "torchrun" in plan.write_script(target, overwrite=True).read_text()


@pytest.mark.parametrize("name", ["tuned.sh", "tuned"])
def test_hand_edits_are_kept_beside_the_new_copy(plan, tmp_path, name):
    target = plan.write_script(tmp_path / name)
    copy = target.read_text()
    assert plan.write_script(target).read_text() == copy and not list(tmp_path.glob("*.bak*"))
    for backup in (f"{name}.bak", f"{name}.bak2"):
        target.write_text(f"{copy}# {backup}\n")
        with pytest.warns(UserWarning, match=f"kept as {backup}"):
            assert plan.write_script(target).read_text() == copy
    kept = {path.name: path.read_text() for path in tmp_path.glob("*.bak*")}
    assert kept == {backup: f"{copy}# {backup}\n" for backup in (f"{name}.bak", f"{name}.bak2")}
