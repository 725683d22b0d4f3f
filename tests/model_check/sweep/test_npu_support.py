"""The expected answers were read in the wheels' lists, in op-plugin's source and in torch's."""

import os
import socket
import sys
import zipfile
from functools import cache
from pathlib import Path

import pytest
import torch

from nbpkg.errors import Error
from nbpkg.model_check.sweep import npu_support
from nbpkg.model_check.sweep.npu_support import read_support

WHEELS = Path(__file__).parents[3] / "build" / "ascend-wheels"
LIST = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
TINY = """
supported:
- view
- func: sin.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
  impl_ns: op_api
- func: nonzero(Tensor self) -> Tensor
  sparse: op_api
custom:
- func: npu_thing(Tensor self) -> Tensor
tocpu: [tan]
unsupported: [tanh]
"""


@cache
def real(version):
    if not (found := list(WHEELS.glob(f"torch_npu-{version}*.whl"))):
        pytest.skip(f"`make build/ascend-wheels` downloads torch_npu {version}")
    return read_support(found[0])


def wheel(folder, listing=TINY, version="1.9.0.post1"):
    path = folder / "torch_npu.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(LIST, listing)
        archive.writestr("torch_npu/version.py", f"__version__ = '{version}'")
        archive.writestr("torch_npu/__init__.py", "raise SystemExit('imported')")
    return path


@pytest.fixture(params=["2.7.1", "2.13"])
def support(request):
    return real(request.param)


def test_operators_by_name(support):
    expected = {
        "native": "aten.addmm.default aten.add_.Tensor aten.view.default npu.npu_rms_norm.default",
        "decomposed": "aten.t.default aten.unsqueeze_.default aten.cumsum_.default aten.new_zeros.default",
        "cpu fallback": "aten.lgamma.default aten.digamma_.default aten.linalg_cholesky_ex.default "
        "aten.mvlgamma.default aten.huber_loss.default aten._embedding_bag_per_sample_weights_backward.default",
        "unknown": "mylib.foo.default aten.nothing.default npu.nothing.default aten.logcumsumexp.default "
        "aten._scaled_dot_product_flash_attention_for_cpu.default aten.logit.default nonsense",
    }
    for answer, names in expected.items():
        assert {name: support.of(name) for name in names.split()} == dict.fromkeys(names.split(), answer)


def test_a_call_shows_what_a_composite_is_made_of(support):
    x = torch.full((2, 2), 3.0, requires_grad=True)
    assert support.of("aten.logcumsumexp.default", ((x, 0), {})) == "cpu fallback"
    assert support.of("aten.special_gammaln.default", ((x,), {})) == "cpu fallback"
    assert support.of("aten._foreach_lgamma.default", (([x],), {})) == "cpu fallback"
    assert support.of("aten.rot90.default", ((x,), {})) == "decomposed"
    assert support.of("aten._safe_softmax.default", ((x, 0), {})) == "decomposed"
    assert support.of("aten.rot90.default", (("wrong",), {})) == "unknown"


def test_tracing_a_call_has_no_side_effects(support):
    x, state = torch.full((2,), 3.0), torch.get_rng_state()
    assert support.of("aten.deg2rad_.default", ((x,), {})) == "decomposed"
    assert support.of("aten.randn_like.default", ((x,), {})) == "decomposed"
    assert x.tolist() == [3, 3] and torch.equal(torch.get_rng_state(), state)


def test_scatter_reduce_is_listed_in_2_13_but_mostly_runs_on_the_cpu():
    name, args = "aten.scatter_reduce.two", (torch.ones(2), 0, torch.tensor([0]), torch.ones(1))
    assert real("2.7.1").of(name) == "cpu fallback"
    assert real("2.13").of(name, ((*args, "amax"), {})) == "cpu fallback"
    assert real("2.13").of(name, ((*args, "sum"), {})) == "unknown"


def test_custom_operators(support):
    kernels = {
        "plain": ("CompositeImplicitAutograd", lambda x: x.sin() + 1, "decomposed"),
        "gamma": ("CompositeExplicitAutograd", lambda x: x.lgamma() + 1, "cpu fallback"),
        "numpy": ("CompositeExplicitAutograd", lambda x: torch.from_numpy(x.numpy() * 2) + 1, "unknown"),
        "cpu": ("CPU", torch.sin, "unknown"),
        "card": ("PrivateUse1", torch.sin, "native"),
    }
    with torch.library._scoped_library("support_test", "DEF") as library:
        for name, (key, kernel, answer) in kernels.items():
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, kernel, key)
            assert support.of(f"support_test.{name}.default", ((torch.ones(2),), {})) == answer, name


def test_a_wheel_its_folders_and_an_installation_read_alike(tmp_path, monkeypatch):
    support = read_support(wheel(tmp_path))
    assert support.source.startswith("torch_npu 1.9.0.post1 (it is for torch 1.9")
    names = ["view", "sin", "cos", "nonzero", "tan", "tanh"]
    answers = ["native", "decomposed", "cpu fallback", "cpu fallback", "cpu fallback", "unknown"]
    assert [support.of(f"aten.{name}.default") for name in names] == answers
    assert support.of("npu.npu_thing.default") == "native"
    with zipfile.ZipFile(wheel(tmp_path)) as archive:
        archive.extractall(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert read_support(tmp_path) == read_support(tmp_path / "torch_npu") == read_support(None) == support
    assert "torch_npu" not in sys.modules
    monkeypatch.setattr(sys, "path", [])
    assert read_support(None) is None


def test_no_caveat_for_this_torch(tmp_path):
    assert read_support(wheel(tmp_path, version=torch.__version__)).source == f"torch_npu {torch.__version__}"


@pytest.mark.parametrize("listing", ["", "supported: []", "supported: [3]", "a: [", "text", "large"])
def test_a_damaged_list(tmp_path, listing):
    with pytest.raises(Error, match="is damaged"):
        read_support(wheel(tmp_path, " " * 9 * 2**20 if listing == "large" else listing))


def test_what_is_not_torch_npu(tmp_path):
    cut = wheel(tmp_path)
    cut.write_bytes(cut.read_bytes()[:200])
    for path, words in [(cut, "damaged"), (tmp_path, "it has no"), (tmp_path / "none", "does not exist")]:
        with pytest.raises(Error, match=words):
            read_support(path)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Gives pip no source but what a test names, on a machine with no torch_npu and an empty cache."""
    for name in [name for name in os.environ if name.startswith("PIP_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("NBPKG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(npu_support, "_installed", lambda: None)


def test_auto_downloads_a_wheel_once(tmp_path, monkeypatch, index):
    path = wheel(tmp_path, version="2.13.0").rename(tmp_path / "torch_npu-2.13.0-py3-none-any.whl")
    with zipfile.ZipFile(path, "a") as archive:
        about = "torch_npu-2.13.0.dist-info"
        archive.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: torch-npu\nVersion: 2.13.0\n")
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert read_support(None) is None
    assert (support := read_support("auto")) == read_support(path)
    path.unlink()
    assert read_support("auto") == support


def test_with_no_network_auto_gives_the_reason_and_the_way_out(monkeypatch, index):
    with socket.socket() as refusing:  # it is bound, and does not listen
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{refusing.getsockname()[1]}/simple")
        with pytest.raises(
            Error, match=r"cannot reach the package index \(NewConnectionError\).*`torch_npu=`"
        ):
            read_support("auto")
