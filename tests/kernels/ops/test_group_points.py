import itertools
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import binding as llvm

import nbpkg
from nbpkg import AdsGroupPoints, group_points
from nbpkg.kernels.inputs import LAYOUTS
from nbpkg.kernels.ops.group_points import loops, on_cpu

FEATURES = torch.tensor([[[10.0, 20, 30]]])
HAS_OPENMP = on_cpu.threads._parallel is not None
needs_openmp = pytest.mark.skipif(not HAS_OPENMP, reason="Without OpenMP, the cpu backend uses one thread.")
cpu_backends = pytest.mark.parametrize("backend", ["torch", "cpu"])


def indices_of(*values):
    return torch.tensor([[values]], dtype=torch.int32)


def batch(dtype=torch.float32, B=2, C=19, N=37, npoints=23, nsample=11):
    torch.manual_seed(0)
    return torch.randn(B, C, N, dtype=dtype, requires_grad=True), torch.randint(N, (B, npoints, nsample))


def python(program, **environment):
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300, env=os.environ | environment)


@cpu_backends
def test_known_values(backend):
    features = FEATURES.half().requires_grad_()
    output = group_points(features, indices_of(2, 0, 2), backend=backend)
    assert output.flatten().tolist() == [30, 10, 30]
    output.backward(torch.tensor([1, 9, 2, 9, 4]).half()[::2].view(1, 1, 1, 3))
    assert features.grad.flatten().tolist() == [2, 0, 5]


@cpu_backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_in_float32(backend, dtype):
    features = FEATURES.to(dtype).requires_grad_()
    group_points(features, indices_of(*[1] * 4096), backend=backend).sum().backward()
    assert features.grad.flatten().tolist() == [0, 4096, 0]


@given(st.lists(st.integers(1, 35), min_size=5, max_size=5), st.sampled_from(list(LAYOUTS)))
def test_the_cpu_kernel_equals_numpy(sizes, layout):
    features, indices = batch(torch.float64, *sizes)
    output = group_points(LAYOUTS[layout](features), LAYOUTS[layout](indices), backend="cpu")
    gradient = torch.randint(-9, 9, output.shape).double()
    output.backward(LAYOUTS[layout](gradient))
    for b, points in enumerate(indices.numpy()):
        assert np.array_equal(output[b].detach(), features[b].detach().numpy()[:, points])
        sums = np.zeros(features.shape[1:])
        np.add.at(sums, (slice(None), points), gradient[b].numpy())
        assert np.array_equal(features.grad[b], sums)


@pytest.fixture(params=[1, 4, 8])
def height(request, monkeypatch):
    """Has the cpu backend take this many channels at a time, on two threads, whatever the sizes."""
    monkeypatch.setattr(on_cpu, "_height", lambda *_: request.param)
    monkeypatch.setattr(on_cpu, "_job", on_cpu._job.__wrapped__)
    monkeypatch.setattr(on_cpu, "_GRAIN", 1)
    monkeypatch.setattr(on_cpu.threads, "max_threads", lambda: 2 if HAS_OPENMP else 1)
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_every_loop_equals_torch_bit_for_bit(height, dtype):
    for channels, size, npoints in [(1, 5, 1), (3, 37, 23), (17, 16, 16), (35, 50, 7)]:
        features, indices = batch(dtype, 3, channels, size, npoints, 3)
        gradient = torch.randn(3, channels, npoints, 3).to(dtype)
        expected = group_points(features, indices, backend="torch")
        if height * dtype.itemsize >= 16 or height == 1:  # lower tiles are never chosen
            assert torch.equal(on_cpu.forward(features.detach(), indices), expected)
        (sums,) = torch.autograd.grad(expected, features, gradient)
        assert torch.equal(on_cpu.backward(gradient, indices, size), sums)


@pytest.mark.parametrize(("dtype", "bad"), [(torch.int32, -1), (torch.int32, 37), (torch.int64, 2**32 + 1)])
def test_every_loop_finds_a_bad_index_anywhere(height, dtype, bad):
    features, valid = batch(B=3, C=5, npoints=5, nsample=7)
    for b, p, s in itertools.product(range(3), range(5), range(7)):
        indices = valid.to(dtype, copy=True)
        indices[b, p, s] = bad
        message = re.escape(f"indices{[b, p, s]} is {bad}")
        with pytest.raises(nbpkg.Error, match=message):
            on_cpu.forward(features.detach(), indices)
        with pytest.raises(nbpkg.Error, match=message):
            on_cpu.backward(torch.ones(3, 5, 5, 7), indices, 37)


@needs_openmp
@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_threads_share_the_rows_of_a_large_cloud(threads, dtype, request, monkeypatch):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    monkeypatch.setattr(on_cpu, "_job", on_cpu._job.__wrapped__)
    monkeypatch.setattr(loops, "scatter_sparse", sparse := Mock(wraps=loops.scatter_sparse))
    size, rng = 70_001, np.random.default_rng(0)
    for B, C in [(1, 1), (1, 3), (3, 3)]:
        # Each point is next to where one thread's part ends and the next one's begins.
        ends = np.arange(threads + 1) * B * C * size // threads
        points = rng.choice((ends[:, None] + [-1, 0, 1]).ravel() % size, (B, 20, 9))
        gradient = torch.tensor(rng.integers(-9, 9, (B, 20, 9, C))).to(dtype).permute(0, 3, 1, 2)
        sums = np.zeros((B, C, size))
        for b in range(B):
            np.add.at(sums[b], (slice(None), points[b]), gradient[b].numpy())
        indices = torch.tensor(points)
        assert np.array_equal(on_cpu.backward(gradient, indices, size), sums)
        for bad in (-1, size):
            indices[-1, -1, -1] = bad
            with pytest.raises(nbpkg.Error, match=f"is {bad}, outside"):
                on_cpu.backward(gradient, indices, size)
    assert sparse.call_count == 9


@cpu_backends
@pytest.mark.parametrize("shape", [(1, 0, 3), (1, 2, 0)])
def test_indices_are_checked_against_empty_features(backend, shape):
    with pytest.raises(nbpkg.Error, match="is 3, outside"):
        group_points(torch.empty(shape), indices_of(*[3] * 40), backend=backend)


@cpu_backends
def test_torchs_own_checks(backend):
    features, indices = batch(torch.float64, 2, 3, 5, 4, 2)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: group_points(x, indices, backend=backend), features)
    outcomes = torch.library.opcheck(torch.ops.nbpkg.group_points, (features, indices, backend))
    assert set(outcomes.values()) == {"SUCCESS"}


def test_autocast_and_compile():
    features, indices = batch()
    weight = torch.randn(19, 19)

    def loss(x):
        with torch.autocast("cpu", torch.bfloat16):
            grouped = group_points(weight @ x, indices)
        assert grouped.dtype == torch.bfloat16
        return grouped.float().square().sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(call(features), features) for call in (loss, compiled)))


@pytest.mark.parametrize("backend", [None, "torch", "cpu", "triton", "mx_driving"])
@pytest.mark.parametrize(
    ("features", "indices", "message"),
    [
        (FEATURES, indices_of(0, 3), r"indices\[0, 0, 1\] is 3, outside the range \[0, 3\)"),
        (FEATURES, indices_of(0, -1), r"indices\[0, 0, 1\] is -1"),
        (FEATURES, torch.tensor([[[2**32]]]), "is 4294967296"),
        (FEATURES[0], indices_of(0), r"shape \(B, C, N\)"),
        (FEATURES, indices_of(0)[0], r"shape \(B, npoints, nsample\)"),
        (FEATURES.int(), indices_of(0), "not int32"),
        (FEATURES, indices_of(0).float(), "not float32"),
        (FEATURES.repeat(2, 1, 1), indices_of(0), "batch size"),
        (FEATURES, indices_of(0).to("meta"), "share a device"),
        (FEATURES.numpy(), indices_of(0), "not a ndarray"),
    ],
)
def test_bad_input_is_refused_before_any_launch(backend, features, indices, message):
    with pytest.raises(nbpkg.Error, match=message):
        group_points(features, indices, backend=backend)


def test_the_vendors_contract():
    features, indices = batch()
    context = Mock()
    output = AdsGroupPoints.forward(context, features, indices)
    assert context.for_backwards[0] is indices and context.for_backwards[1] == 37
    gradient, nothing = AdsGroupPoints.backward(context, torch.ones_like(output))
    AdsGroupPoints.apply(features, indices).sum().backward()
    assert nothing is None and torch.equal(gradient, features.grad) and gradient.sum() == output.numel()
    with pytest.raises(nbpkg.Error) as raised:
        AdsGroupPoints.backward(context, torch.empty(0, 0, 0, 0))
    assert str(raised.value) == "Error! Input Tensor can not be a empty Tensor.\n"


@needs_openmp
def test_the_thread_count_changes_no_bit():
    features, indices = batch(B=5, C=70, npoints=100)
    gradient, before, results = torch.randn(5, 70, 100, 11), torch.get_num_threads(), []
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        results += torch.autograd.grad(group_points(features, indices, backend="cpu"), features, gradient)
    assert all(torch.equal(results[0], other) for other in results)


@needs_openmp
@pytest.mark.parametrize(("channels", "size", "npoints"), [(16, 37, 100), (1, 20_001, 5)])
def test_idle_threads_write_nothing_past_the_scratch_memory(channels, size, npoints, request, monkeypatch):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(8)  # these sizes are worth two
    memory = torch.full([2**16], 255, dtype=torch.uint8)
    monkeypatch.setattr(on_cpu.threads, "empty_on_huge_pages", allocate := Mock(return_value=memory))
    _, indices = batch(B=1, C=channels, N=size, npoints=npoints)
    on_cpu.backward(torch.ones(1, channels, npoints, 11), indices, size)
    (asked,), _ = allocate.call_args.args
    assert (memory[asked:] == 255).all()


def test_fewer_threads_than_were_asked_for_do_all_the_work():
    program = """
import nbpkg, torch
features, indices = torch.randn(4, 32, 64), torch.randint(64, (4, 100, 50))
expected = features[torch.arange(4)[:, None, None], :, indices].permute(0, 3, 1, 2).clone()
torch.set_num_threads(4)
assert (nbpkg.group_points(features, indices).numpy() == expected.numpy()).all()
"""
    python(program, OMP_THREAD_LIMIT="1")


@pytest.mark.slow
def test_without_numba_the_cpu_uses_the_portable_backend():
    program = """
import sys
sys.modules["numba"] = sys.modules["llvmlite"] = None
import nbpkg, pytest, torch
features, indices = torch.randn(4, 32, 64, requires_grad=True), torch.randint(64, (4, 100, 50))
output = nbpkg.group_points(features, indices)
assert torch.equal(output, features[torch.arange(4)[:, None, None], :, indices].permute(0, 3, 1, 2))
output.sum().backward()
assert features.grad.sum() == output.numel()
result = nbpkg.sweep("group_points", grid={"direction": ["forward", "backward"]}, device="cpu")
assert result.ok and result.meta["backend"] == "torch"
with pytest.raises(nbpkg.Error) as raised:
    nbpkg.group_points(features, indices, backend="cpu")
assert 'pip install "nbpkg[cpu]"' in str(raised.value)
result = nbpkg.sweep("group_points", implementation="cpu", grid={"C": 3}, device="cpu")
assert not result.ok and 'pip install "nbpkg[cpu]"' in result.table.message[0]
"""
    python(program)


def test_with_numba_a_sweep_checks_the_cpu_backend():
    assert nbpkg.sweep("group_points", grid={"C": 3}, device="cpu").meta["backend"] == "cpu"


def grouped(seed):
    features, indices = batch(C=64, npoints=100)
    return group_points(features.detach(), indices, backend="cpu")


def test_in_dataloader_workers(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    expected = grouped(0)  # the parent's threads have run, which is when a fork is dangerous
    loader = torch.utils.data.DataLoader(range(4), None, collate_fn=grouped, num_workers=2, timeout=60)
    assert [torch.equal(each, expected) for each in loader] == [True] * 4


@pytest.mark.slow
def test_compiled_code_is_cached_and_needs_no_special_instructions(tmp_path):
    program = """
import nbpkg, os
from nbpkg.kernels.ops.group_points import loops
grid = {"C": [1, 7], "N": 17, "dtype": "float16", "direction": ["forward", "backward"], "values": ["normal", "extreme"]}
nbpkg.sweep("group_points", implementation="cpu", grid=grid).assert_ok()
assert loops.gather_tiles(2, 4, 8).cache_hits == int(os.environ["HITS"])
"""
    for hits in "01":
        python(program, HITS=hits, NBPKG_CACHE=str(tmp_path), NUMBA_CPU_NAME="generic")


@pytest.mark.slow
def test_cached_code_is_dropped_when_the_vector_operations_change(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(nbpkg.__file__).parent, tmp_path / "nbpkg")
    monkeypatch.chdir(tmp_path)
    program = """
import os
from nbpkg.kernels.ops.group_points import loops
assert loops.gather_rows(4, 4).cache_hits == int(os.environ["HITS"])
"""
    for hits in "01":
        python(program, HITS=hits)
    with (copy / "kernels/ops/group_points/simd.py").open("a") as source:
        source.write("# changed\n")
    python(program, HITS="0")


@pytest.mark.slow
@pytest.mark.skipif(not llvm.get_process_triple().startswith("x86_64"), reason="Compiles for x86-64.")
def test_adjacent_indices_are_not_read_with_avx512s_slow_gather(tmp_path):
    program = """
from nbpkg.kernels.ops.group_points import loops
code = loops.gather_tiles(4, 4, 4)._library.get_asm_str()
assert "zmm" in code and "vpgather" not in code
"""
    python(program, NBPKG_CACHE=str(tmp_path), NUMBA_CPU_NAME="znver4", NUMBA_CPU_FEATURES="+avx512f")


def test_the_kernels_compile_to_vector_code_for_aarch64(tmp_path, monkeypatch):
    monkeypatch.setenv("NBPKG_CACHE", str(tmp_path))  # code from the cache comes without its IR
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine()
    for kernel, wanted in [
        (loops.gather_tiles.__wrapped__(4, 4, 8), r"zip1\s+v\d+\.4s"),
        (loops.scatter_tiles.__wrapped__(torch.float16, 4, 8), r"fadd\s+v\d+\.4s"),
    ]:
        module = llvm.parse_assembly(kernel.inspect_llvm())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        assert re.search(wanted, machine.emit_assembly(module))


@pytest.mark.slow
@pytest.mark.old_torch
def test_triton_in_its_interpreter():
    pytest.importorskip("triton")
    program = """
import nbpkg
both = {"direction": ["forward", "backward"]}
grid = [
    {"C": [1, 19, 300], "npoints": 7, "dtype": ["fp32", "fp16", "bf16", "fp64"], **both},
    {"layout": ["strided", "channels_last"], "grad_layout": ["transposed", "expanded"], **both},
    {"pattern": ["same", "ends"], "index_dtype": "int64", "N": [1, 70001], "C": 3, **both},
]
result = nbpkg.sweep("group_points", implementation="triton", grid=grid)
assert (result.table.status == "pass").all(), result.table.message
"""
    python(program, TRITON_INTERPRET="1")
