"""Results with several valid answers, offsets past 2³¹, and kernels that remember an earlier call."""

import ctypes
import mmap
import sys

import pytest
import torch

import nbpkg
from nbpkg.kernels import reproduce
from nbpkg.kernels.cases import cases_of


def forward_only(reference, inputs, axes=None, **fields):
    fields |= {"inputs": inputs, "reference": reference, "axes": axes or {}, "directions": ["forward"]}
    return nbpkg.Kernel("own", **fields)


def status(kernel, implementation):
    return nbpkg.sweep(kernel, implementation=implementation, grid={}).table.status[0]


def levels(result):
    return {each.code: each.level for each in result.verdict.findings if each.code != "forward_only"}


def exit_code(folder, implementation, monkeypatch):
    monkeypatch.setattr(reproduce, "__file__", str(folder / "reproduce.py"))
    monkeypatch.setattr(reproduce, "kernel_under_test", implementation, raising=False)
    monkeypatch.setattr(sys, "argv", ["reproduce.py", f"{reproduce.__name__}:kernel_under_test"])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return reproduce.main()


def furthest_points(points, count, among_ties=0):
    chosen = [0]
    while len(chosen) < count:
        distances = (points[:, None] - points[chosen]).square().sum(2).amin(1)
        chosen.append(int((distances == distances.max()).nonzero()[among_ties]))
    return torch.tensor(chosen)


def test_any_valid_furthest_point_sampling_passes():
    def lattice():
        return torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0)), 6

    def is_valid(got, expected, points, count):
        distances = (points[:, None] - points[got]).square().sum(2).cummin(1).values
        return len(got) == count and all(distances[got[n + 1], n] == distances[:, n].max() for n in range(5))

    def last_of_ties(points, count):
        return furthest_points(points, count, -1)

    assert status(forward_only(furthest_points, lattice), last_of_ties) == "fail"
    kernel = forward_only(furthest_points, lattice, compare=is_valid)
    assert status(kernel, last_of_ties) == "pass"
    assert status(kernel, lambda points, count: torch.arange(count)) == "fail"
    assert status(kernel, lambda points, count: torch.arange(count) + 99) == "fail"
    lenient = forward_only(furthest_points, lattice, compare=lambda got, expected, *_: True)
    assert status(lenient, last_of_ties) == "inconclusive"


def test_any_valid_nms_passes_even_if_it_keeps_another_number_of_boxes(tmp_path, monkeypatch):
    def nms(centres, order=(0, 1, 2)):  # all scores are equal, and boxes overlap if they are under 1.5 apart
        kept = []
        for box in order:
            if all(abs(centres[box] - centres[other]) > 1.5 for other in kept):
                kept.append(box)
        return torch.tensor(kept)

    def is_valid(got, expected, centres):
        overlaps = ((centres[:, None] - centres[got]).abs() < 1.5).sum(1)
        return bool((overlaps[got] == 1).all() and overlaps.all())

    def middle_first(centres):
        return nms(centres, (1, 0, 2))

    kernel = forward_only(nms, lambda: torch.arange(3.0), compare=is_valid)
    assert status(kernel, middle_first) == "pass"
    result = nbpkg.sweep(kernel, implementation=lambda centres: torch.arange(3), grid={})
    result.export(tmp_path)
    assert exit_code(tmp_path, lambda centres: torch.arange(3), monkeypatch) == 1
    assert exit_code(tmp_path, middle_first, monkeypatch) == 2


@pytest.mark.parametrize("compare", [torch.allclose, lambda a, b, rtol=1e-4, **_: torch.allclose(a, b, rtol)])
def test_a_compare_of_two_arguments_gets_no_more(compare):
    assert status(forward_only(torch.exp, lambda: torch.randn(8), compare=compare), torch.exp) == "pass"


COPY = nbpkg.Kernel(
    "copy", inputs=lambda: torch.randn(3, 8), reference=torch.clone, axes={"dtype": ["float16"]}
)


def copy_by_pointer(x, offset_type=ctypes.c_int32):
    out = x.new_empty(x.shape)
    for row in range(len(x)):
        offset = offset_type(row * x.stride(0)).value
        ctypes.memmove(out[row].data_ptr(), x.data_ptr() + offset * x.element_size(), out[row].nbytes)
    return out


def copy_with_int64(x):
    return copy_by_pointer(x, ctypes.c_int64)


def test_a_row_offset_that_wraps_fails_in_the_acceptance_grid(tmp_path, monkeypatch):
    cases = [case for case in cases_of(COPY, None) if case["direction"] == "forward"]
    grid = [case for case in cases if case["layout"] in ("contiguous", "padded", "huge_stride")]
    assert nbpkg.sweep(COPY, implementation=copy_with_int64, grid=grid).ok
    result = nbpkg.sweep(COPY, implementation=copy_by_pointer, grid=grid)
    assert result.failures.layout.tolist() == ["huge_stride"]
    result.export(tmp_path)
    assert (tmp_path / "case.safetensors").stat().st_size < 10_000
    assert exit_code(tmp_path, copy_by_pointer, monkeypatch) == 1
    assert exit_code(tmp_path, copy_with_int64, monkeypatch) == 0


def test_with_no_room_for_a_huge_stride_there_is_a_note(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("Cannot allocate memory")

    monkeypatch.setattr(mmap, "mmap", refuse)
    result = nbpkg.sweep(COPY, implementation=copy_by_pointer, grid={"layout": ["contiguous", "huge_stride"]})
    assert result.ok and levels(result) == {"no_huge_stride": "note"}


SCALED = forward_only(torch.mul, lambda n, scale: (torch.randn(n), scale), {"n": [32], "scale": [2.0]})
SCALES = {"n": [32, 33], "scale": [2.0, 0.5]}


def test_a_scalar_that_is_cached_by_shape_is_blamed_on_earlier_calls(tmp_path):
    scales = {}

    def caching(x, scale):
        return x * scales.setdefault(x.shape, scale)

    result = nbpkg.sweep(SCALED, implementation=caching, grid=SCALES, out=tmp_path / "sweep.json")
    for each in (result, nbpkg.load(tmp_path / "sweep.json")):
        assert each.verdict.findings[0].code == "earlier_calls" and "only where" not in repr(each)


@pytest.mark.parametrize("wrong_from", [0, 128])
def test_a_fault_that_no_earlier_call_causes_is_blamed_on_its_axis(wrong_from):
    def stateless(x, scale):
        return x * (2.0 if len(x) == 32 or len(x) >= wrong_from else scale)

    result = nbpkg.sweep(SCALED, implementation=stateless, grid=SCALES)
    assert levels(result) == {"wrong_result": "fail"} and "scale is 0.5" in repr(result)


def test_a_sweep_says_if_it_left_out_backward():
    for directions, is_noted in [("forward", True), (["forward", "backward"], False)]:
        findings = nbpkg.sweep("swiglu", grid={"direction": directions}).verdict.findings
        assert any(each.code == "forward_only" for each in findings) == is_noted
