"""A seeded sample of tests/benchmarks/faults.py, from the models whose zeros and buffers hide most."""

import pytest

from tests.benchmarks import faults

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", faults.DTYPES)
@pytest.mark.parametrize("check", faults.CHECKS)
def test_a_planted_fault_is_blamed_on_its_place(check, dtype, tmp_path):
    drawn = faults.select(0, [f"{check}/{dtype}"], models=("lora", "dit", "resnet"))
    case = next(each for each in drawn if each.site and not faults.is_harmless(each))
    outcome, headline = faults.run(case, tmp_path)
    assert outcome == "right place", f"{case}: {headline}"


@pytest.mark.parametrize("check", faults.CHECKS)
def test_a_healthy_model_passes(check, tmp_path):
    outcome, headline = faults.run(faults.Case(check, "bfloat16", "dit"), tmp_path)
    assert outcome == "healthy", headline
