"""A recording as a file, and from the command line."""

import json
import weakref
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import nbpkg
from nbpkg.cli import main
from nbpkg.runtime.tensor_store import TensorWriter
from tests.model_check.precision.models import Does, batch, wrong
from tests.model_check.precision.recorded_models import convolving, correct, new_adapter, skew

# `nbpkg.record(*correct(), SAMPLE)` in format 1. Never write it again: a new format gets a new sample beside it.
SAMPLE = Path(__file__).with_name("samples") / "recording-1.safetensors"
# The same of `convolving()` in format 2, on the simulated NPU, whose convolutions use HF32.
HF32_SAMPLE = SAMPLE.with_name("recording-2.safetensors")
# The same of `new_adapter()` in format 3.
THIRD_SAMPLE = SAMPLE.with_name("recording-3.safetensors")


def test_a_recording_in_the_first_format_still_opens():
    model, inputs = correct()
    assert nbpkg.precision(model, inputs, reference=SAMPLE).ok
    skew(model[1], forward=1.001)
    assert nbpkg.precision(model, inputs, reference=str(SAMPLE)).first_failure.module == "1"


def test_a_recording_in_the_second_format_keeps_its_hf32_setting():
    model, inputs = convolving()
    result = nbpkg.precision(model, inputs, reference=HF32_SAMPLE)
    assert result.ok and set(result.table["dtype"][result.table.module == "0"]) == {"hf32"}
    assert result.meta["recording"]["reduced_precision"][0]["format"] == "hf32"
    assert "torch.npu.conv.allow_hf32 = False" in repr(result)
    skew(model[1], forward=1.001)
    assert nbpkg.precision(model, inputs, reference=HF32_SAMPLE).first_failure.module == "1"


def test_a_recording_in_the_third_format_has_buffers_and_random_weights():
    model, inputs = new_adapter()
    assert nbpkg.precision(model, inputs, reference=THIRD_SAMPLE).ok
    with skew(model[3], forward=2):
        assert nbpkg.precision(model, inputs, reference=THIRD_SAMPLE).first_failure.module == "3"
    model[1].momentum = 0.2
    assert nbpkg.precision(model, inputs, reference=THIRD_SAMPLE).first_failure.tensor.startswith("running_")


@pytest.mark.parametrize(("version", "shape"), [(1, [2, 5]), (2, [2, 2, 6, 6]), (3, [6, 4])])
def test_load_shows_a_recording_in_any_format(version, shape):
    loaded = nbpkg.load(Path(__file__).with_name("samples") / f"recording-{version}.safetensors")
    assert [list(each.shape) for each in loaded.batch] == [shape]
    for shown in (repr(loaded), loaded._repr_html_()):
        assert "A recording of Sequential in float32" in shown and str(shape) in shown


class Gated(nn.Linear):
    def forward(self, x, gate=None, scale=1):
        return super().forward(x if gate is None else x * gate) * scale


X, Y, Z = torch.rand(3, 2, 4)


@pytest.mark.parametrize(
    ("inputs", "loss"),
    [
        ({"gate": Y, "x": X, "scale": 2}, None),
        ({"x": X, "gate": X}, None),
        ((X, None, 3), None),
        ((X, Y, Z), nn.MSELoss()),
        (({"x": X}, Z), nn.MSELoss()),
    ],
)
def test_a_loaded_recording_gives_its_batch_back(inputs, loss, tmp_path):
    model = Gated(4, 4)
    path = nbpkg.record(model, inputs, tmp_path / "step.safetensors", loss=loss)
    loaded = nbpkg.load(path).batch
    assert type(loaded) is type(inputs) and len(loaded) == len(inputs)
    assert nbpkg.precision(model, loaded, reference=path, loss=loss).ok  # another batch would be an error


def test_load_says_what_a_safetensors_file_lacks(tmp_path):
    model, path = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), tmp_path / "step.safetensors"
    with pytest.raises(nbpkg.Error, match=r"does not hold inputs\[0\]"):
        nbpkg.load(nbpkg.record(model, X, path, modules="1")).batch  # noqa: B018
    save_file(model.state_dict(), path)
    with pytest.raises(nbpkg.Error, match="a safetensors file, but not a recording"):
        nbpkg.load(path)


def test_the_safetensors_library_reads_it(tmp_path):
    model, x = nn.Linear(16, 4), batch()
    path = nbpkg.record(model, x, tmp_path / "step.safetensors")
    with safe_open(path, "pt") as file:
        assert file.metadata()["nbpkg.recording"] == "3"
        origin = json.loads(file.metadata()["step"])["origin"]
    assert (origin["device"], origin["versions"]["torch"]) == ("cpu", torch.__version__)
    assert any(torch.equal(tensor, model(x)) for tensor in load_file(path).values())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "damaged: it is cut short"),
        (lambda data: data[:100], "damaged: it is cut short"),
        (lambda data: data + b"0", "damaged: .*too long"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged: a tensor does not match"),
        (lambda data: data.replace(b"float32", b"float16", 1), "damaged: its description"),
        (lambda data: data.replace(b'"F32"', b'"I32"', 1), "damaged: a tensor does not match"),
        (lambda data: data.replace(b'"shape":', b'"shape";'), "damaged: .*broken header"),
        (lambda data: data.replace(b'recording":"1"', b'recording":"4"'), "format 4.*Upgrade"),
        (lambda data: b"", "is not a recording"),
        (lambda data: b"PK\x03\x04" + data, "is not a recording"),
    ],
)
def test_a_damaged_file_gets_a_clear_error(tmp_path, damage, message):
    (tmp_path / "step").write_bytes(damage(SAMPLE.read_bytes()))
    with pytest.raises(nbpkg.Error, match=message):
        nbpkg.precision(*correct(), reference=tmp_path / "step")


def test_other_files_are_neither_read_nor_replaced(tmp_path):
    weights = tmp_path / "model.safetensors"
    save_file({"weight": torch.ones(2)}, weights)
    for path, message in [
        (weights, "but not a recording"),
        (tmp_path, "folder"),
        (tmp_path / "x", "Cannot read"),
    ]:
        with pytest.raises(nbpkg.Error, match=message):
            nbpkg.precision(*correct(), reference=path)
    with pytest.raises(nbpkg.Error, match="another kind of file"):
        nbpkg.record(*correct(), weights)


def test_a_failure_leaves_the_old_file_and_no_other(tmp_path):
    path = tmp_path / "step.safetensors"
    path.write_bytes(SAMPLE.read_bytes())
    for limit in (1000, 10_000):  # reached by the tensors, and only with the header
        with pytest.raises(nbpkg.Error, match=r"exceed max_gib.*modules="):
            nbpkg.record(*correct(), path, max_gib=limit / 2**30)
    with pytest.raises(nbpkg.Error, match="ZeroDivisionError"):
        nbpkg.record(Does(lambda _, x: 1 / 0), batch(), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == SAMPLE.read_bytes()


def test_written_tensors_are_not_kept_in_memory(tmp_path, monkeypatch):
    held, counts, put = [], [], TensorWriter.put

    def counting(writer, tensor):
        held.append(weakref.ref(tensor))
        counts.append(len({id(each()) for each in held if each() is not None}))
        return put(writer, tensor)

    monkeypatch.setattr(TensorWriter, "put", counting)
    nbpkg.record(nn.Sequential(*(nn.Linear(16, 16) for _ in range(10))), batch(), tmp_path / "step")
    assert len(counts) > 40 and max(counts) <= 2


def test_both_ends_from_the_command_line(tmp_path, capsys):
    model, path, out = (
        "tests.model_check.precision.recorded_models:correct",
        str(tmp_path / "step"),
        str(tmp_path / "r.json"),
    )
    assert main(["record", model, "-o", path, "--modules", "1", "5"]) == 0
    assert main(["precision", model, "--reference", path, "--dtype", "bfloat16", "-o", out]) == 0
    assert "the checked part (1, 5)" in capsys.readouterr().out and not wrong(nbpkg.load(out))
    assert main(["precision", model, "--reference", path, "-o", path]) == 1
    assert "one of the inputs" in capsys.readouterr().err
