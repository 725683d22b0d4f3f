import dataclasses

import pytest
import torch

import nbpkg
from tests.kernels.test_timing import DOUBLE


def swept(behaviours, kernel=DOUBLE, **options):
    """Sweeps a function that on case `n` is correct, is wrong, raises or is unsupported, as letter `n` says."""

    def implementation(x):
        behaviour = behaviours[len(x) - 32]
        if behaviour in "eu":
            raise {"e": ValueError, "u": nbpkg.Unsupported}[behaviour]("no")
        return x * (2 if behaviour == "r" else 3)

    grid = {"n": range(32, 32 + len(behaviours))}
    return nbpkg.sweep(kernel, implementation=implementation, grid=grid, **options)


def test_each_case_says_how_it_changed(tmp_path):
    before = nbpkg.load(swept("rrrrwwwuuu").save(tmp_path / "before.json"))
    assert before.compare(swept("rweureurwur")).change.tolist() == [
        "still passing",
        "regressed",
        "regressed",
        "no longer judged",
        "fixed",
        "still failing",
        "no longer judged",
        "newly passing",
        "newly failing",
        "still unjudged",
        "unpaired",
    ]


def test_different_kernels_are_refused():
    with pytest.raises(nbpkg.Error, match="different kernels: 'double' and 'twice'"):
        swept("r").compare(swept("r", dataclasses.replace(DOUBLE, name="twice")))


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"seed": 1}, r"`seed` \(0 and 1\)"),
        ({"accumulate": "input"}, "`accumulate`"),
        ({"kernel": dataclasses.replace(DOUBLE, inputs=lambda n: torch.rand(n))}, "the Kernel's inputs"),
        ({"kernel": dataclasses.replace(DOUBLE, tolerance=(1e-3, 0))}, "the Kernel's inputs"),
    ],
)
def test_a_change_of_settings_is_neither_a_fix_nor_a_regression(options, warning):
    with pytest.warns(UserWarning, match=warning):
        both = swept("rrw").compare(swept("rwr", **options))
    assert both.change.tolist() == ["still passing", "not comparable", "not comparable"]


def test_rows_judged_by_another_tolerance_are_not_resumed():
    lenient = swept("r", dataclasses.replace(DOUBLE, tolerance=(1e-3, 0)))
    with pytest.raises(nbpkg.Error, match="cannot be resumed"):
        swept("r", resume=lenient)
