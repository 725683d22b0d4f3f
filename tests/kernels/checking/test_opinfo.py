"""A seeded sample of the OpInfo benchmark: torch's operators pass against themselves, and fail when 2% off."""

import random

import pytest

from tests.benchmarks.opinfo import OPERATORS, outcomes_of

pytestmark = pytest.mark.slow

# Each of these has shown a bug in the rule.
HARD = ["_native_batch_norm_legit", "native_layer_norm", "sgn", "nn.functional.interpolate.bicubic"]


@pytest.mark.filterwarnings("ignore")
def test_a_sample_of_opinfo():
    sampled = sorted(OPERATORS, key=lambda name: random.Random(name).random())[:12]  # the same in every torch
    outcomes = [each for name in [*HARD, *sampled] for each in outcomes_of(name)]
    # Some of torch's half-precision kernels are wrong, and then the same operator in float32 must be right.
    assert not [each for each in outcomes if (each.widened or each.status) in ("fail", "error")]
    assert sum(each.status == "pass" for each in outcomes) >= 0.95 * len(outcomes)
    off = [each.off for each in outcomes if each.off]
    assert len(off) > 100 and off.count("fail") >= 0.99 * len(off) and "error" not in off
