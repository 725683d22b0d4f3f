import pytest
import torch

import nbpkg


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture(params=["reference", "recording"])
def compare(request, tmp_path):
    """Checks one model against another that is trusted, directly or through a recording."""

    def run(model, trusted, inputs, **options):
        if request.param == "recording":
            trusted = nbpkg.record(trusted, inputs, tmp_path / "step", loss=options.get("loss"))
        return nbpkg.precision(model, inputs, reference=trusted, **options)

    return run
