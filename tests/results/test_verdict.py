"""One verdict for a result, from which all else follows, and which passes only what was checked."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import nbpkg
from nbpkg.cli import main
from nbpkg.examples import pretrained
from nbpkg.step import snapshot
from tests.ascend.models import FAMILIES, healthy
from tests.model_check.sweep.other_forms import Applying
from tests.model_check.sweep.test_sweep_model import Spoiling

SAMPLES = sorted((Path(__file__).parent / "samples").glob("v*/*.json"))
MARKS = {"pass": "✓", "fail": "✗", "inconclusive": "?"}
X = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))


def codes(result, *levels):
    return [each.code for each in result.verdict.findings if not levels or each.level in levels]


def assert_all_agree(result, status):
    assert result.verdict.status == status and result.ok == (status == "pass"), result
    data, metadata = result._repr_mimebundle_()
    assert f'<div class="verdict {status}"><b>{MARKS[status]} ' in data["text/html"]
    assert data["text/plain"][0] == MARKS[status] and metadata["nbpkg"]["status"] == status
    if status == "pass":
        result.assert_ok()
    else:
        with pytest.raises(AssertionError):
            result.assert_ok()


@given(st.lists(st.sampled_from(["note", "warning", "inconclusive", "fail"])))
def test_the_worst_finding_comes_first_and_gives_the_status(levels):
    verdict = nbpkg.Verdict(
        "So.", [nbpkg.Finding(str(n), each, "Text.", "Do.") for n, each in enumerate(levels)]
    )
    expected = [
        each for level in ("fail", "inconclusive", "warning", "note") for each in levels if each == level
    ]
    assert [each.level for each in verdict.findings] == expected
    assert verdict.status == (expected[0] if {"fail", "inconclusive"} & set(levels) else "pass")


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_whatever_a_release_saved_has_a_verdict(path):
    result = nbpkg.load(path)
    assert_all_agree(result, result.verdict.status)
    if path.stem in ("sweep", "precision"):
        assert (result.verdict.status == "fail") == result.table.status.isin(["fail", "error", "nan"]).any()


@torch.library.custom_op("verdicts::constant", mutates_args=())
def constant(x: torch.Tensor) -> torch.Tensor:
    return torch.full_like(x, 123)


constant.register_autograd(lambda ctx, gradient: gradient)


class HalfWrong(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 1.5 * x)
    backward = staticmethod(lambda ctx, gradient: 1.5 * gradient)


class InNumpy(HalfWrong):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(1.5 * x.detach().numpy()))


def custom():
    return nn.Sequential(nn.Linear(8, 8), Applying(constant), Applying(torch.sum)), X


@pytest.mark.parametrize(
    ("function", "name"),
    [(constant, "verdicts.constant"), (HalfWrong.apply, "HalfWrong"), (InNumpy.apply, "InNumpy")],
)
def test_an_operator_with_no_reference_is_no_pass(function, name, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), Applying(function))
    result = nbpkg.sweep_model(model, X, progress=False)
    assert_all_agree(result, "inconclusive")
    assert f'references={{"{name}": ' in result.verdict.findings[0].advice
    assert nbpkg.load(result.save(tmp_path / "a.json")).verdict == result.verdict
    assert_all_agree(nbpkg.sweep_model(model, X, references={name: lambda x: x * 1}, progress=False), "fail")


def test_the_exit_code_follows(tmp_path):
    assert main(["sweep", f"{__name__}:custom", "-o", str(tmp_path / "a.json")]) == 1
    assert nbpkg.load(tmp_path / "a.json").verdict.status == "inconclusive"


def test_an_earlier_releases_unjudged_call_is_no_pass_either(tmp_path):
    def as_version_3(function):
        path = nbpkg.sweep_model(nn.Sequential(nn.Linear(8, 8), function), X, progress=False).save(
            tmp_path / "a.json"
        )
        saved = json.loads(path.read_text()) | {"format_version": 3}
        saved["tables"] = {"table": saved["tables"]["table"]}
        saved["meta"]["model"]["left_out"] = ["DDP's gradient reduction was not run."]
        del saved["meta"]["model"]["deviations"]
        path.write_text(json.dumps(saved))
        return nbpkg.load(path)

    assert_all_agree(as_version_3(Applying(InNumpy.apply)), "inconclusive")
    assert "float64" in codes(as_version_3(Applying(lambda x: x.double().cos())), "warning")
    dropping = as_version_3(nn.Dropout())
    assert dropping.ok and "DDP's" in repr(dropping)


@pytest.mark.parametrize("name", ["gpt2", *FAMILIES])
def test_a_healthy_model_passes_with_dropout_on_and_no_wheel(name, monkeypatch):
    monkeypatch.setattr("nbpkg.model_check.sweep.sweep.read_support", lambda _: None)
    result = nbpkg.sweep_model(*healthy(name), progress=False)
    assert_all_agree(result, "pass")
    (note,) = (each for each in result.verdict.findings if each.code == "no_wheel")
    assert note.level == "note" and "torch_npu=" in note.advice


def test_a_large_error_that_half_precision_could_explain_is_no_pass():
    model, labels = (
        nn.Conv2d(3, 5, 1),
        torch.randint(5, (8, 24, 24), generator=torch.Generator().manual_seed(0)),
    )
    options = {
        "loss": lambda y: nn.functional.cross_entropy(y, labels),
        "dtype": "bfloat16",
        "progress": False,
    }
    assert nbpkg.sweep_model(model, torch.randn(8, 3, 24, 24), **options).ok
    with Spoiling(
        torch.ops.aten.nll_loss2d_forward.default, lambda out, *_: out[0].mul_(1.3), torch.bfloat16
    ):
        assert not nbpkg.sweep_model(model, torch.randn(8, 3, 24, 24), **options).ok


def _written_in_numpy(x):
    y = x.clone()
    y.detach().numpy()[:] = 123
    return y


@pytest.mark.parametrize(
    ("function", "status"),
    [
        (_written_in_numpy, "inconclusive"),
        (lambda x: x + torch.from_numpy(np.tanh(x.detach().numpy())), "inconclusive"),
        (lambda x: x + torch.tensor(x.tolist()), "inconclusive"),
        (lambda x: (x.detach().numpy(), x.tolist(), x * 2)[-1], "pass"),  # as for a log
    ],
)
def test_work_that_leaves_torch_and_comes_back_is_no_pass(function, status):
    result = nbpkg.sweep_model(nn.Sequential(nn.Linear(8, 8), Applying(function)), X, progress=False)
    assert_all_agree(result, status)


def test_a_reference_that_raises_is_no_pass():
    def reference(x):
        return x * 2 if len(x) == 8 else 1 / 0

    kernel = nbpkg.Kernel(
        "double", inputs=lambda n: (torch.randn(n),), reference=reference, axes={"n": [8, 9]}
    )
    result = nbpkg.sweep(kernel, implementation=lambda x: x + x, grid={"n": [8, 9]}, progress=False)
    assert codes(result, "fail", "inconclusive") == ["reference_failed"]


def test_gradients_of_zero_check_no_backward():
    result = nbpkg.precision(nn.Linear(8, 8), X, loss=lambda y: 0 * y.sum())
    assert codes(result, "fail", "inconclusive") == ["zero_gradients"]


def test_a_recording_keeps_no_secret_of_the_batch(tmp_path):
    class Named(nn.Linear):
        def forward(self, x, source):
            return super().forward(x)

    model, source = Named(8, 8), "https://bob:SECRET@host/a /home/alice/a.py"
    path = nbpkg.record(model, (X, source), tmp_path / "a.safetensors")
    assert b"SECRET" not in path.read_bytes() and b"alice" not in path.read_bytes()
    assert nbpkg.precision(model, (X, source), reference=path).ok
    with pytest.raises(nbpkg.Error, match="another batch"):
        nbpkg.precision(model, (X, source.replace("alice", "carol")), reference=path)


def test_a_negative_learning_rate_is_named():
    model = nn.Linear(8, 8)
    for steps, expected in [(5, []), (20, ["bad_learning_rate"])]:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 5)
        assert codes(nbpkg.audit(model, optimizer, scheduler, steps=steps), "fail") == expected


def test_compiled_code_is_not_passed_on_its_eager_form():
    model = torch.compile(nn.Linear(8, 8), backend="eager")
    for result in (nbpkg.precision(model, X), nbpkg.sweep_model(model, X, progress=False)):
        assert codes(result, "fail", "inconclusive") == ["compiled"]


def test_a_reference_that_changes_its_method_says_so():
    def refusing_halves(x):
        if x.dtype == torch.bfloat16:
            raise TypeError("no halves")
        return x.tanh()

    kernel = nbpkg.Kernel("tanh", inputs=lambda: (torch.randn(64),), reference=refusing_halves, axes={})
    for dtype, says_so in [("float32", False), ("bfloat16", True)]:
        result = nbpkg.sweep(kernel, implementation=torch.tanh, grid={"dtype": dtype}, progress=False)
        assert result.ok and ("perturbed_inputs" in codes(result)) == says_so


@pytest.fixture
def folder(tmp_path):
    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=32, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_a_patched_forward_is_what_is_checked(folder):
    model, batches = pretrained.open_model(str(folder))
    assert not model.training
    activation = model.transformer.h[0].mlp.act
    activation.forward = patch = lambda x: nn.functional.gelu(x.half()).to(x.dtype)
    result = nbpkg.precision(model, batches(1, 8))
    assert result.first_failure.module == "transformer.h.0.mlp.act"
    assert vars(activation)["forward"] is patch and not model.training


def test_a_patched_forward_is_checked_even_if_train_removes_it():
    class Kernelizing(nn.Sequential):
        def train(self, mode=True):
            vars(self[1]).pop("forward", None)
            return super().train(mode)

    model = Kernelizing(nn.Linear(8, 8), nn.Tanh()).eval()
    model[1].forward = lambda x: x.half().tanh().to(x.dtype)
    result = nbpkg.precision(model, X)
    assert result.first_failure.module == "1" and codes(result, "warning") == ["patch_removed_by_train"]


@pytest.mark.parametrize("command", ["precision", "record", "sweep"])
def test_weights_are_random_only_when_asked_for(command, folder, tmp_path, capsys):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    words = [command, str(folder), "-o", str(tmp_path / "out")]
    assert (
        main(words) == 1 and "--random-weights" in capsys.readouterr().err and not (tmp_path / "out").exists()
    )
    assert main([*words, "--random-weights"]) == 0
    assert command == "record" or "random_weights" in codes(nbpkg.load(tmp_path / "out"), "warning")


def test_weights_that_a_checkpoint_lacks_are_named(folder):
    weights = {
        name: each for name, each in load_file(folder / "model.safetensors").items() if "mlp" not in name
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    model, batches = pretrained.open_model(str(folder))
    assert codes(nbpkg.precision(model, batches(1, 8)), "fail", "inconclusive") == ["missing_weights"]


def test_distilgpt2_with_no_hub_is_an_error(monkeypatch):
    monkeypatch.setattr(pretrained, "_hub_name_or_cache", lambda name: 1 / 0)
    with pytest.raises(nbpkg.Error, match="random_weights=True"):
        nbpkg.example("distilgpt2")


@pytest.fixture
def npu_without_cann(monkeypatch):
    if hasattr(torch, "npu") or torch.cuda.is_available():
        pytest.skip("this machine has a card")
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    monkeypatch.setattr("nbpkg.runtime.devices._load_torch_npu", lambda: "no CANN")
    monkeypatch.delenv("NBPKG_DEVICE")


def test_the_cpu_does_not_pass_for_an_npu(npu_without_cann):
    for device, expected in [
        (None, ["npu_unusable"]),
        (nbpkg.choose_device(), ["npu_unusable"]),
        ("cpu", []),
    ]:
        sweep = nbpkg.sweep("rms_norm", grid={}, device=device, progress=False)
        for result in (sweep, nbpkg.precision(nn.Linear(8, 8), X, device=device)):
            assert codes(result, "fail", "inconclusive") == expected


def outcomes(request, **options):
    test, found = nbpkg.sweep_tests("rms_norm", **options), []
    for case in test.pytestmark[0].args[1]:
        try:
            found.append(test(case, request) or "passed")
        except (pytest.fail.Exception, pytest.skip.Exception) as outcome:
            found.append(type(outcome).__name__.lower())
    return found


def test_the_cpu_does_not_pass_for_an_npu_in_sweep_tests(npu_without_cann, request):
    assert outcomes(request, grid={}) == ["failed"] and outcomes(request, grid={}, device="cpu") == ["passed"]


def test_sweep_tests_are_not_green_if_all_are_skipped(request):
    def wide_only(x, weight, eps):
        if x.shape[-1] < 64:
            raise nbpkg.Unsupported("too narrow")
        return nn.functional.rms_norm(x, x.shape[-1:], weight, eps)

    assert outcomes(request, implementation=wide_only, grid={"hidden": [8, 64]}) == ["skipped", "passed"]
    assert outcomes(request, implementation=wide_only, grid={"hidden": [8, 16]}) == ["failed", "failed"]


class Counting(nn.Linear):
    def forward(self, x):
        self.counts[-1] += 1
        return super().forward(x)


def test_a_large_array_is_restored_or_refused_beforehand(monkeypatch):
    model = Counting(8, 8)
    model.counts = np.zeros(65 * 2**20, np.uint8)
    assert nbpkg.precision(model, X).ok and model.counts[-1] == 0
    monkeypatch.setattr(snapshot, "free_bytes", lambda device: 2**27)
    with pytest.raises(nbpkg.Error, match="NumPy arrays"):
        nbpkg.precision(model, X)
    assert model.counts[-1] == 0
