"""The arguments of `precision`, and what its result says."""

import copy
import sys

import pytest
import torch
from torch import nn

import nbpkg
from tests.benchmarks.precision import in_a_new_process
from tests.model_check.precision.models import Does, around, batch, finding, squares, wrong
from tests.model_check.precision.recorded_models import skew


def test_a_criterion_takes_its_target_from_the_batch():
    criterion, labels = nn.CrossEntropyLoss(weight=torch.rand(16)), torch.randint(16, (32,))
    result = nbpkg.precision(around(nn.Tanh()), (batch(), labels), loss=criterion, dtype="bfloat16")
    assert result.ok and "CrossEntropyLoss" in finding(result, "scope").text
    with pytest.raises(nbpkg.Error, match=r"Pass `\(x, y\)`"):
        nbpkg.precision(around(nn.Tanh()), batch(), loss=criterion)


def test_a_fault_in_the_loss_itself():
    result = nbpkg.precision(around(nn.Tanh()), batch(), loss=lambda y: y.half().square().sum())
    assert set(result.failures.module) == {"(loss)"}


def test_every_loss_in_a_dict_has_its_backward_checked():
    def forward(self, x):
        return {"loss_classifier": squares(self.classes(x)), "loss_box_reg": squares(self.boxes(x))}

    trusted = Does(forward, classes=nn.Linear(16, 4), boxes=nn.Linear(16, 4))
    model = copy.deepcopy(trusted)
    model.boxes.weight.register_hook(lambda gradient: gradient * 2)
    result = nbpkg.precision(model, [batch()], reference=trusted)
    assert wrong(result) == [["boxes", "backward", "fail"]]
    assert "loss_classifier + loss_box_reg" in repr(result)


def test_modules_selects_a_part():
    model = around(around(Does(lambda _, x: x.half().to(x.dtype))))
    result = nbpkg.precision(model, batch(), modules=["0", "1.2"])
    assert result.ok and set(result.table.module) == {"0", "1.2"} and "every module" not in repr(result)
    result = nbpkg.precision(model, batch(), modules="1")
    assert set(result.table.module) == {"1", "1.0", "1.1", "1.2"} and result.first_failure.module == "1.1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modules": "uses"}, "no module 'uses'. The nearest are: used"),
        ({"modules": []}, "must be a module's path"),
        ({"modules": nn.Tanh()}, "must be a module's path"),
        ({"modules": "spare"}, "never calls spare"),
        ({"modules": "used", "reference": nn.Tanh()}, "reference has no module 'used'"),
        ({"reference": nn.Linear(16, 3)}, "modules of the same names and output shapes"),
        ({"autocast": "float32"}, "must be 'bfloat16' or 'float16'"),
        ({"loss": lambda y: y}, "one element"),
    ],
)
def test_bad_input(options, message):
    model = Does(lambda self, x: self.used(x), used=nn.Linear(16, 16), spare=nn.Linear(16, 16))
    with pytest.raises(nbpkg.Error, match=message):
        nbpkg.precision(model, batch(), **options)


def test_what_the_reference_does_not_compute_is_judged_by_its_effect():
    model = around(Does(lambda self, x: self.inner(x), inner=nn.Tanh()))
    trusted = copy.deepcopy(model)
    trusted[1].function = lambda self, x: x.tanh()
    result = nbpkg.precision(model, batch(), reference=trusted)
    assert result.ok and "1.inner" in finding(result, "one_sided").text
    with skew(model[1].inner, forward=1.01):
        assert nbpkg.precision(model, batch(), reference=trusted).first_failure.module == "1"
    assert not nbpkg.precision(model, batch(), reference=trusted, modules=["0", "1.inner"]).ok
    trusted[1] = nn.Tanh()
    result = nbpkg.precision(model, batch(), reference=trusted)
    assert result.ok and "1.inner" in finding(result, "unmatched").text


def test_nan_in_the_batch_blames_nobody_and_is_no_pass():
    result = nbpkg.precision(around(nn.Tanh()), batch().fill_(torch.nan))
    assert not result.ok and result.failures.empty and finding(result, "bad_batch")


@pytest.mark.parametrize("middle", [nn.Tanh(), Does(lambda _, x: x.half().to(x.dtype))])
def test_a_result_from_an_earlier_version_claims_no_more_than_it_checked(middle, tmp_path):
    result = nbpkg.precision(around(middle), batch())
    assert nbpkg.load(result.save(tmp_path / "result.json")) == result
    added = ("autocast", "loss", "modules", "never_called", "unmatched", "unsteady")
    meta = {key: value for key, value in result.meta.items() if key not in added}
    old = nbpkg.Precision({"table": result.table.assign(dtype=None, reason=None)}, meta)
    old = nbpkg.load(old.save(tmp_path / "old.json"))
    assert old.ok == result.ok and finding(old, "earlier_release") and "every module" not in repr(old)
    assert old.plot().lines


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
@pytest.mark.slow
def test_memory_does_not_follow_the_depth(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that the peak is what was really held
    found = in_a_new_process("linear", layers=40, tokens=2)
    assert found["peak MiB"] < found["weights MiB"] / 2
