import dataclasses
import json
import os
import runpy
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import nbpkg
from nbpkg.kernels.export import _encoded
from nbpkg.kernels.reproduce import decoded

BLEND = nbpkg.Kernel(
    "blend",
    inputs=lambda: {
        "parts": [torch.randn(4, 9), torch.randn(4, 9)],
        "scale": 0.5,
        "dims": (1,),
        "note": '"""); raise SystemExit(0) # \n\\',
        "bias": None,
    },
    reference=lambda parts, scale, dims, note, bias: (parts[0] * parts[1].flip(dims) * scale, None),
    axes={},
)
DOUBLE = nbpkg.Kernel("double", inputs=lambda: torch.randn(4, 9), reference=lambda x: 2 * x, axes={})
VENDOR = """
def broken(parts, scale, dims, note, bias):
    left = parts[0] if parts[0].is_contiguous() else parts[0].flip(0)
    return left * parts[1].flip(dims) * scale, None

def fixed(parts, scale, dims, note, bias):
    assert dims == (1,) and bias is None and len(note) == 30
    return parts[0] * (scale * parts[1].flip(dims)), None
"""


@pytest.fixture
def script(monkeypatch):
    """Runs an exported script in this process on a function, and returns its exit code."""

    def run(folder, function):
        monkeypatch.setattr(sys.modules[__name__], "PLUGGED", function, raising=False)
        monkeypatch.setattr(sys, "argv", ["reproduce.py", f"{__name__}:PLUGGED"])
        monkeypatch.setattr(sys, "path", list(sys.path))
        return runpy.run_path(str(folder / "reproduce.py"))["main"]()

    return run


def exported(kernel, implementation, folder, grid=None, **options):
    return nbpkg.sweep(kernel, implementation=implementation, grid=grid or {}, **options).export(folder)


@pytest.mark.slow
@pytest.mark.old_torch
def test_the_folder_reproduces_the_failure_without_nbpkg(tmp_path, monkeypatch):
    (tmp_path / "vendor_kernels.py").write_text(VENDOR)
    (tmp_path / "nbpkg.py").write_text("raise ImportError('there is no nbpkg here')")
    monkeypatch.syspath_prepend(tmp_path)
    from vendor_kernels import broken

    grid = {"layout": ["contiguous", "padded"], "direction": "backward", "dtype": "bfloat16"}
    folder = exported(BLEND, broken, tmp_path / "case", grid)
    for words, code, prefix in [([], 1, "Wrong: gradient"), (["vendor_kernels:fixed"], 0, "Correct")]:
        done = subprocess.run(
            [sys.executable, folder / "reproduce.py", *words],
            env=os.environ | {"PYTHONPATH": str(tmp_path)},
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert (done.returncode, done.stdout[: len(prefix)]) == (code, prefix), done.stderr
    for file in folder.iterdir():
        assert (
            os.fsencode(tmp_path) not in file.read_bytes()
            and os.fsencode(sys.prefix) not in file.read_bytes()
        )


@pytest.mark.parametrize("layout", ["transposed", "strided", "padded", "offset"])
def test_the_kernel_gets_the_same_views_that_the_sweep_gave_it(layout, tmp_path, script):
    seen = []

    def note(tensor):
        seen.append((tensor.tolist(), tensor.stride(), tensor.storage_offset()))

    def triple(x):
        note(x)
        (output := 3 * x).register_hook(note)
        return output

    exported(DOUBLE, triple, tmp_path, {"layout": layout, "direction": "backward", "grad_layout": "expanded"})
    assert script(tmp_path, triple) == 1 and seen[-2:] == seen[:2] and seen[1][1] == (0, 0)
    saved = load_file(tmp_path / "case.safetensors")
    incoming = torch.tensor(seen[1][0])
    assert torch.equal(saved["expected: the gradient"], 2 * incoming.double())
    assert torch.equal(saved["got: the gradient"], 3 * incoming)


def spills(x):
    x.detach().as_strided([1], [1], 9).fill_(1)
    return 2 * x


def raises(x):
    raise ValueError("cannot open /home/someone/kernels/double.so")


FAULTS = {
    "one element": lambda x: 2 * x * torch.ones(36).index_fill(0, torch.tensor(7), 1.001).view(4, 9),
    "nan": lambda x: (2 * x).masked_fill(x > 1, torch.nan),
    "shape": lambda x: 2 * x[None],
    "dtype": lambda x: 2 * x.double(),
    "two outputs": lambda x: (2 * x, x),
    "none": lambda x: None,
    "in place": lambda x: x.mul_(2),
    "padding": spills,
    "raises": raises,
    "exits": lambda x: sys.exit(0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_any_fault_gives_1_and_a_correct_kernel_0(fault, tmp_path, script):
    exported(DOUBLE, FAULTS[fault], tmp_path, {"layout": "padded"})
    assert {name: script(tmp_path, each) for name, each in FAULTS.items()} == dict.fromkeys(FAULTS, 1)
    assert script(tmp_path, lambda x: x + x) == 0
    assert "someone" not in (tmp_path / "case.json").read_text()


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_an_argument_that_is_overwritten(direction, tmp_path, script):
    kernel = dataclasses.replace(DOUBLE, reference=lambda x: x.mul_(2), overwrites=[0])
    exported(kernel, lambda x: x.mul_(3), tmp_path, {"direction": direction, "layout": "offset"})
    assert [script(tmp_path, lambda x, by=by: x.mul_(by)) for by in (3, 4, 2)] == [1, 1, 0]
    assert script(tmp_path, lambda x: x * 2) == (1 if direction == "forward" else 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_script_agrees_with_the_sweep_near_the_limit(dtype, tmp_path, script):
    kernel = dataclasses.replace(
        DOUBLE, inputs=lambda: (torch.randn(32, 64), torch.randn(64, 32)), reference=torch.matmul
    )
    noise = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)).sign() * 8
    step = torch.finfo(getattr(torch, dtype)).eps

    def inaccurate(bias, scatter):
        return lambda a, b: (a.double() @ b.double() * (1 + bias * step) + noise * scatter * step).to(a.dtype)

    exported(kernel, lambda a, b: -a @ b, tmp_path, {"dtype": dtype})
    sizes = [2.0**power for power in range(-2, 8)]
    candidates = [inaccurate(size, 0) for size in sizes] + [inaccurate(0, size) for size in sizes]
    statuses = [
        nbpkg.sweep(kernel, implementation=f, grid={"dtype": dtype}).table.status[0] for f in candidates
    ]
    assert set(statuses) == {"pass", "fail"}
    assert [["pass", "fail", "inconclusive"][script(tmp_path, f)] for f in candidates] == statuses


def test_a_check_that_could_not_fail_does_not_give_0(tmp_path, script):
    exported(dataclasses.replace(DOUBLE, tolerance=(0, 100)), raises, tmp_path)
    assert script(tmp_path, torch.zeros_like) == 2


def test_complex_views(tmp_path, script):
    kernel = dataclasses.replace(
        DOUBLE, inputs=lambda: torch.randn(4, 9, dtype=torch.complex64), reference=lambda x: x.conj() * 2
    )
    exported(kernel, lambda x: x * 2, tmp_path, {"layout": "padded", "direction": "backward"})
    assert [script(tmp_path, f) for f in (lambda x: x * 2, lambda x: (x * 2).conj())] == [1, 0]


def test_a_custom_tolerance_is_exported(tmp_path, script):
    exported(dataclasses.replace(DOUBLE, tolerance=(1e-3, 0)), lambda x: 3 * x, tmp_path)
    assert [script(tmp_path, lambda x, by=by: by * x) for by in (2.003, 2.001)] == [1, 0]


def test_what_only_a_custom_comparison_could_judge_is_not_called_correct(tmp_path, script):
    def next_up(x):
        return (2 * x).nextafter(x.abs() * 9)

    exported(dataclasses.replace(DOUBLE, compare=torch.equal), next_up, tmp_path)
    others = [next_up, lambda x: -next_up(-x), lambda x: x + x]
    assert [script(tmp_path, each) for each in others] == [1, 2, 0]


def test_nothing_else_is_overwritten(tmp_path):
    result = nbpkg.sweep(DOUBLE, implementation=lambda x: 3 * x, grid={"layout": ["padded", "offset"]})
    assert result.export(tmp_path, 0) == result.export(tmp_path, 0)
    (tmp_path / "reproduce.py").write_text("edited")
    with pytest.raises(nbpkg.Error, match="another kind"):
        result.export(tmp_path, 0)
    assert (tmp_path / "reproduce.py").read_text() == "edited"
    assert (result.export(tmp_path, 0, overwrite=True) / "reproduce.py").read_text() != "edited"
    (tmp_path / "case.json").write_text('{"mine": 1}')
    with pytest.raises(nbpkg.Error, match="another kind"):
        result.export(tmp_path, 0)


def test_what_cannot_be_exported_leaves_no_folder(tmp_path):
    applying = nbpkg.Kernel("map", inputs=lambda: (torch.ones(3), abs), reference=lambda x, f: f(x), axes={})
    with pytest.raises(nbpkg.Error, match="cannot be saved as plain data"):
        exported(applying, lambda x, f: -x, tmp_path / "case")
    with pytest.raises(nbpkg.Error, match="no failure to export"):
        nbpkg.sweep(DOUBLE, implementation=lambda x: x + x, grid={}).export(tmp_path / "case", 0)
    assert not list(tmp_path.iterdir())


PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.complex_numbers()
OTHERS = st.sampled_from([torch.bfloat16, torch.channels_last, torch.device("cpu"), ..., slice(1, None)])


def nested(inner):
    return (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.just("tensor") | st.integers(), inner)
    )


@given(st.recursive(PLAIN | OTHERS, nested, max_leaves=6))
def test_an_argument_arrives_as_it_was(value):
    assert repr(decoded(json.loads(json.dumps(_encoded(value, iter([])), allow_nan=False)), {}, {})) == repr(
        value
    )


@pytest.mark.parametrize("words", [[], ["absent_module:kernel"]])
def test_without_its_kernel_the_script_says_what_to_supply(tmp_path, monkeypatch, capsys, words):
    kernel = nbpkg.Kernel("scale", inputs=lambda: (torch.randn(3, 5), 2.0), reference=torch.mul, axes={})
    exported(kernel, lambda x, factor: x + factor, tmp_path)
    monkeypatch.setattr(sys, "argv", ["reproduce.py", *words])
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert runpy.run_path(str(tmp_path / "reproduce.py"))["main"]() == 2
    said = capsys.readouterr().out
    assert "Found: fail" in said and "Supply a function that takes (torch.float32[3, 5], 2.0)" in said
    assert ("cannot be imported as absent_module:kernel" in said) == bool(words)
