import os
import subprocess
import sys

import pytest

from nbpkg.cli.doctor import check_private_names, mismatches
from nbpkg.runtime.cann import AUTOLOAD, cann_is_loadable
from nbpkg.runtime.private import _MEGATRON_NAMES

GOOD = {
    "torch": "2.7.1+cpu",
    "torch_npu": "2.7.1.post2",
    "mx_driving": "26.2.0.post2",
    "megatron-core": "0.16.1",
}
BREAKS_SEQUENCE_NUMBERS = """
import sys
if "torch_problems" in " ".join(sys.orig_argv):
    import torch
    torch.autograd._get_sequence_nr = lambda: -9
"""


def fake_megatron(folder, without=None):
    """Writes a megatron-core that imports at once, and has only the names that nbpkg replaces."""
    sources = {"megatron.core": "__version__ = '0.16.1'\n", "megatron": ""}
    for name, modules in _MEGATRON_NAMES.items():
        for module in modules:
            sources[module] = sources.get(module, "") + ("" if name == without else f"{name} = None\n")
    for module, source in sources.items():
        package = folder.joinpath(*module.split("."))
        package.mkdir(parents=True, exist_ok=True)
        (package / "__init__.py").write_text(source)
    (info := folder / "megatron_core-0.16.1.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text("Name: megatron-core\nVersion: 0.16.1\n")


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


@pytest.mark.slow
def test_the_doctor_works_where_torch_does_not_import(python, tmp_path):
    fake_megatron(tmp_path)
    done = python("-m", "nbpkg", "doctor")
    assert done.returncode == 0
    for words in ("bare `import torch` fails", "2.1.0 does not fit", "Profile [cpu]", "right in 8 cases"):
        assert words in done.stdout
    assert "private APIs   Those of torch and megatron-core work." in done.stdout


@pytest.mark.old_torch
@pytest.mark.slow
def test_the_doctor_reports_changed_private_names_and_an_unusable_device(python, tmp_path):
    fake_megatron(tmp_path, without="_GLOBAL_MEMORY_BUFFER")
    (tmp_path / "sitecustomize.py").write_text(BREAKS_SEQUENCE_NUMBERS)
    done = python("-m", "nbpkg", "doctor", "--device", "npu")
    assert done.returncode == 1
    problems = "\n".join(line for line in done.stdout.splitlines() if line.startswith("problem"))
    assert "has changed autograd's sequence numbers" in problems
    assert "no longer has `_GLOBAL_MEMORY_BUFFER`" in problems
    assert " work." not in done.stdout


def test_a_private_name_that_is_gone_is_a_problem(tmp_path):
    (tmp_path / "torch.py").write_text("__version__, nn = '9.0', None")
    ((topic, text),) = check_private_names(["torch"], {"PYTHONPATH": str(tmp_path)})
    assert topic == "problem" and "torch 9.0 lacks a private name" in text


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
