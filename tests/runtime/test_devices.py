import pytest
import torch

import nbpkg
from nbpkg.errors import require
from nbpkg.runtime.devices import choose_device, why_absent


@pytest.mark.parametrize("kind", ["npu", "cuda"])
def test_an_absent_device_is_an_error_not_a_fallback(kind, monkeypatch):
    name = kind if why_absent(kind) else f"{kind}:99"
    with pytest.raises(nbpkg.Error, match=f"'{name}' cannot be used"):
        choose_device(name)
    monkeypatch.setenv("NBPKG_DEVICE", name)
    with pytest.raises(nbpkg.Error, match="from NBPKG_DEVICE"):
        choose_device()
    assert choose_device(" CPU ") == torch.device("cpu")


def test_a_missing_package_comes_with_its_install_command():
    with pytest.raises(nbpkg.Error, match="pip install some-package"):
        require("some_package_that_is_absent", "some-package")
