import os
import subprocess
import sys

import pytest

from nbpkg.cli.doctor import mismatches
from nbpkg.runtime.cann import AUTOLOAD, cann_is_loadable

GOOD = {
    "torch": "2.7.1+cpu",
    "torch_npu": "2.7.1.post2",
    "mx_driving": "26.2.0.post2",
    "megatron-core": "0.16.1",
}


@pytest.fixture
def python(tmp_path):
    """One with a torch_npu that torch loads by itself, and that fails as the real one does without CANN."""
    if cann_is_loadable():
        pytest.skip("this machine has CANN")
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (info := tmp_path / "torch_npu-2.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 2.1.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    environment = {
        name: value for name, value in os.environ.items() if name not in (AUTOLOAD, "NBPKG_DEVICE")
    }
    options = {"env": environment | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}, "timeout": 300}
    return lambda *words: subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)


def test_without_cann_we_work_on_the_cpu_and_say_so_once(python):
    done = python(
        "-c", "import nbpkg; print(nbpkg.choose_device(), nbpkg.choose_device()); nbpkg.choose_device('npu')"
    )
    assert done.stdout == "cpu cpu\n" and done.stderr.count("Running on cpu") == 1
    assert "cannot be used" in (last := done.stderr.splitlines()[-1]) and "set_env.sh" in last


def test_the_doctor_works_where_torch_does_not_import(python):
    done = python("-m", "nbpkg", "doctor")
    assert done.returncode == 0
    for words in ("bare `import torch` fails", "2.1.0 does not fit", "Profile [cpu]", "right in 8 cases"):
        assert words in done.stdout
    assert python("-m", "nbpkg", "doctor", "--device", "npu").returncode == 1


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"versions": GOOD | {"torch": "2.8.0"}}, "torch-npu==2.8.0.*"),
        ({"versions": GOOD | {"torch": "2.13.0", "torch_npu": "2.13.0"}}, "Use torch 2.7.1"),
        ({"versions": GOOD | {"triton": "3.2.0", "triton-ascend": "3.2.0"}}, "only one"),
        ({"versions": GOOD | {"megatron-core": "0.17.0"}}, "megatron-core==0.16.1"),
        ({"versions": {"torch": "2.7.1"}}, "torch_npu is missing"),
        ({"python": (3, 12)}, "Python 3.11"),
        ({"cann": False}, "set_env.sh"),
        ({"cuda_build": True}, "CPU build"),
    ],
)
def test_each_mismatch_has_its_fix(change, fix):
    healthy = {"versions": GOOD, "python": (3, 11), "cann": True, "cuda_build": False}
    (found,) = mismatches(**healthy | change)
    assert fix in found and not list(mismatches(**healthy))
