import itertools

import numpy as np
import pytest
import torch

import nbpkg

DOUBLE = nbpkg.Kernel(
    "double", inputs=lambda n: torch.randn(n), reference=lambda x: 2 * x, axes={"n": [32, 33]}
)


@pytest.fixture
def costing(monkeypatch):
    """Makes implementations that cost the given milliseconds in turn, on a clock that only they move."""
    now = [0.0]
    monkeypatch.setattr("nbpkg.runtime.meters.time.perf_counter", lambda: now[0])

    def make(costs, function=lambda x: x + x):
        costs = itertools.cycle(costs)

        def implementation(x):
            now[0] += next(costs) / 1e3
            return function(x)

        return implementation

    return make


def outcome(timing):
    return timing.verdict.status, *(each.code for each in timing.verdict.findings if each.level != "note")


def test_medians_and_iqrs_leave_out_the_check_and_the_warm_up(costing, tmp_path):
    both = {"a": costing([500] * 4 + [1, 2, 3, 4, 90]), "b": costing([12])}
    timing = nbpkg.time_kernel(DOUBLE, both, repeats=5, warmup=2)
    assert np.allclose(timing.table[["time_ms", "spread_ms", "relative"]], [[3, 2, 1], [12, 0, 4]])
    assert np.allclose(timing.samples.time_ms, [1, 2, 3, 4, 90] + [12] * 5)
    assert timing.verdict.headline.startswith("a is fastest") and timing.ok and "[cpu]" in repr(timing)
    loaded = nbpkg.load(timing.save(tmp_path / "timing.json"))
    assert loaded == timing and len(loaded.compare(timing)) == 2
    assert "verdict fail" not in loaded.explore().output.value


def test_implementations_are_interleaved_and_none_is_always_first():
    calls = []
    both = {name: lambda x, name=name: calls.append(name) or x + x for name in "ab"}
    nbpkg.time_kernel(DOUBLE, both, repeats=4, warmup=0)
    assert "".join(calls[-8:]) == "abbaabba"


def test_a_gap_within_the_iqr_has_no_winner(costing):
    timing = nbpkg.time_kernel(DOUBLE, {"a": costing([8, 10, 12]), "b": costing([11])}, repeats=9)
    assert "too close" in timing.verdict.headline and "is fastest" not in repr(timing) and timing.ok


def test_an_implementation_that_fails_any_case_is_not_ranked(costing):
    three = {
        "<b>wrong": costing([1], lambda x: x * (2 if len(x) == 32 else 3)),
        "good": costing([5]),
        "slow": costing([10]),
    }
    timing = nbpkg.time_kernel(DOUBLE, three, grid={"n": [32, 33]}, repeats=3)
    wrong = timing.table[timing.table.implementation == "<b>wrong"]
    assert wrong.status.tolist() == ["pass", "fail"] and wrong.relative.isna().all()
    assert "good is fastest in 2 of 2" in repr(timing) and timing.verdict.headline.startswith(
        "<b>wrong failed"
    )
    assert outcome(timing) == ("fail", "wrong") and "<b>wrong" not in timing._repr_html_()
    ax = timing.plot()
    assert ax.get_legend().get_texts()[0].get_text() == "<b>wrong (wrong in 1 case)"
    assert "fail" in [text.get_text() for text in ax.texts]


def test_an_implementation_that_raises_or_modifies_its_inputs_affects_no_other():
    calls, seen = itertools.count(), []

    def breaks(x):
        if next(calls) == 7:
            raise ValueError("eighth call")
        return x + x

    def refuses(x):
        raise nbpkg.Unsupported("not here")

    def records(x):
        seen.append(x.clone())
        return x + x

    timing = nbpkg.time_kernel(DOUBLE, [breaks, refuses, lambda x: x.mul_(2), records], repeats=5)
    assert timing.table.status.tolist() == ["error", "unsupported", "fail", "pass"]
    assert outcome(timing) == ("fail", "error", "wrong", "unsupported")
    assert outcome(nbpkg.time_kernel(DOUBLE, [refuses])) == ("inconclusive", "nothing_timed", "unsupported")
    assert timing.table.time_ms.isna().tolist() == [True, True, False, False]
    assert all(torch.equal(each, seen[0]) for each in seen) and timing.plot()


def test_empty_results_prove_nothing():
    timing = nbpkg.time_kernel(DOUBLE, [lambda x: 3 * x], grid={"n": 0}, repeats=3)
    assert outcome(timing) == ("inconclusive", "empty")


def test_an_interrupt_gives_the_cases_so_far():
    def stops(x):
        if len(x) == 33:
            raise KeyboardInterrupt
        return x + x

    timing = nbpkg.time_kernel(DOUBLE, [stops], grid={"n": [32, 33]}, repeats=3)
    assert timing.table.n.tolist() == [32] and outcome(timing) == ("inconclusive", "interrupted")
    assert nbpkg.time_kernel(DOUBLE, [stops], grid={"n": 33}).verdict.status == "inconclusive"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to time"),
        ({"implementations": "torch"}, "a list or a dict"),
        ({"implementations": [lambda x: x, lambda x: x]}, "same name"),
        ({"implementations": [abs], "repeats": 1}, "3 or more"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(nbpkg.Error, match=message):
        nbpkg.time_kernel(DOUBLE, **options)
