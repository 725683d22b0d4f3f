"""Every name and argument that nbpkg uses from torch_npu and mx_driving, against the real wheels' source."""

import ast
import re
import zipfile
from functools import cache
from inspect import Parameter, Signature
from pathlib import Path

import pytest

import nbpkg
from nbpkg.kernels.ops.group_points.operator import EMPTY_GRADIENT
from nbpkg.profiling import kernel_details
from nbpkg.profiling.flops import FORMULAS, may_do_matmuls
from tests.profiling.test_flops_on_ascend import STAND_INS

PACKAGE, WHEELS = Path(nbpkg.__file__).parent, Path(__file__).parents[2] / "build" / "ascend-wheels"
both_versions = pytest.mark.parametrize("version", ["torch_npu-2.7.1", "torch_npu-2.13"])


def read(wheel, pattern):
    if not (found := list(WHEELS.glob(f"{wheel}*.whl"))):
        pytest.skip(f"`make {WHEELS.parent.name}/{WHEELS.name}` downloads {wheel}")
    with zipfile.ZipFile(found[0]) as archive:
        return b"\n".join(archive.read(name) for name in archive.namelist() if re.fullmatch(pattern, name))


def defined(wheel, pattern):
    kinds = ast.FunctionDef | ast.ClassDef
    return {node.name: node for node in ast.parse(read(wheel, pattern)).body if isinstance(node, kinds)}


def uses(receiver, files="**/*.py"):
    """Attributes of whatever matches `receiver` in our source, each with its call if it is called."""
    nodes = [node for file in PACKAGE.glob(files) for node in ast.walk(ast.parse(file.read_text()))]
    calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    return [
        (node.attr, calls.get(node)) for node in attributes if re.fullmatch(receiver, ast.unparse(node.value))
    ]


def assert_binds(call, node, method=False):
    if isinstance(node, ast.ClassDef):
        node, method = next(each for each in node.body if getattr(each, "name", "") == "__init__"), True
    spec = node.args
    defaults = [Parameter.empty] * (len(spec.args) - len(spec.defaults)) + spec.defaults
    named = [
        Parameter(a.arg, Parameter.POSITIONAL_OR_KEYWORD, default=d)
        for a, d in zip(spec.args, defaults, strict=True)
    ]
    named += [Parameter(a.arg, Parameter.KEYWORD_ONLY, default=None) for a in spec.kwonlyargs]
    Signature(named[method:]).bind(*call.args, **{each.arg: None for each in call.keywords})


@both_versions
def test_the_device_module(version):
    real = defined(version, r"torch_npu/npu/(__init__|utils|memory|random)\.py")
    exported = read(version, r"torch_npu/npu/__init__\.py").decode()
    used = uses(r"(devices\.)?backend\(\w+\)|torch\.get_device_module\(.*\)")
    used += uses("card", "runtime/*.py") + uses("m", "kernels/golden/snapshot.py")
    assert len({name for name, _ in used}) >= 15
    for name, call in used:
        is_setting = not call and f"\n{name} = npu_config." in exported
        assert is_setting or (name in real and re.search(rf"\b{name}\b", exported)), name
        if call:
            assert_binds(call, real[name])


@both_versions
def test_the_profiler(version):
    real = defined(version, r"torch_npu/profiler/(profiler|experimental_config|profiler_interface)\.py")
    exported = read(version, r"torch_npu/profiler/__init__\.py").decode()
    used = uses("profiler", "runtime/devices.py")
    assert len(used) >= 5
    for name, call in used:
        assert name in exported
        if call:
            assert_binds(call, real[name])
    source = read(version, r"torch_npu/profiler/.*\.py").decode()
    for name, _ in uses(r"profiler\.Profiler\w+", "runtime/devices.py"):
        assert re.search(rf"Profiler(Activity|Level)\.{name}\b|\b{name} = ", source), name
    assert all(word in source for word in ("_ascend_pt", "ASCEND_PROFILER_OUTPUT", "kernel_details.csv"))
    headers = re.findall(r'"(.+?)"', read(version, r".*/_csv_headers\.py").decode())
    assert set(kernel_details._COLUMNS) - {"inputshapes"} <= set(
        map(kernel_details._normalized, headers)
    )  # shapes are optional


@both_versions
def test_operators_that_we_name(version):
    library = read(version, r"torch_npu/lib/libtorch_npu\.so")
    for name in (b"_fused_adamw_\0", b"aclnnAcosh", b"matmul_backward\0", b"aminmax\0"):
        assert name in library


@cache
def schemas_in(version):
    """The arguments of each of torch_npu's own operators, as a set of strings such as `int? group_type=None`."""
    library = read(version, r"torch_npu/lib/libtorch_npu\.so")
    strings = [each.decode(errors="replace") for each in library.split(b"\0") if b") -> " in each]
    found = filter(None, (re.match(r"([\w.]+)\((.*)\) -> ", each) for each in strings))
    return {match[1]: set(match[2].split(", ")) for match in found}


@both_versions
def test_operators_whose_flops_we_count(version):
    real = schemas_in(version)
    newer = r"_(lstm|gru)_npu.*|.*_v3" if version == "torch_npu-2.7.1" else ""
    for name, arguments in STAND_INS.items():
        if name in real:
            assert set(arguments.split(", ")) <= real[name], name
        else:
            assert re.fullmatch(newer, name), name
    counted = {name for name in FORMULAS if name.startswith("npu::")}
    assert counted <= {f"npu::{name.removesuffix('_')}" for name in STAND_INS}


@both_versions
def test_no_operator_with_a_product_passes_for_free(version):
    free = {name: arguments for name, arguments in schemas_in(version).items() if is_free(name)}
    assert {"npu_rms_norm", "npu_rotary_mul_backward", "npu_swiglu", "npu_moe_token_permute"} <= free.keys()
    for name, arguments in free.items():
        assert not re.search(r"matmul|mm(_|$)|conv|linear|lstm|gru|ffn|attention(?!_update)", name), name
        assert not arguments & {"Tensor value", "Tensor mat2", "Tensor weight1"}, name


def is_free(name):
    return not may_do_matmuls(f"npu::{name.partition('.')[0].removesuffix('_')}")


def test_mx_driving():
    exported = read("mx_driving", r"mx_driving/__init__\.py").decode()
    for name, function in [
        ("scatter_max", "ScatterMaxFunction"),
        ("three_interpolate", "ThreeInterpolateFunction"),
    ]:
        ((used, call),) = uses("module", f"kernels/ops/{name}.py")
        methods = defined("mx_driving", rf"mx_driving/ops/{name}\.py")[function].body
        assert f"import {used}\n" in exported
        assert_binds(
            call, next(each for each in methods if getattr(each, "name", "") == "forward"), method=True
        )
    theirs = read("mx_driving", r"mx_driving/ops/group_points\.py").decode()
    used = dict(uses("vendor", "kernels/ops/group_points/backends.py"))
    assert len(used) == 2
    for name in used:  # the simulator's stand-ins take these same arguments, and check their values
        assert re.search(rf"_C\.{name}\(\w+, \w+, B, C, N, npoints, nsample\)", theirs)
    assert repr(EMPTY_GRADIENT)[1:-1] in theirs


@both_versions
def test_what_torch_npu_does_to_its_process(version):
    transfer = read(version, r"torch_npu/contrib/transfer_to_npu\.py").decode()
    assert "['profiler.profile', " in transfer and "['profiler.ProfilerActivity.CPU', " in transfer
    assert "profiler.profiler" not in transfer
    assert b'set_start_method("fork", force=True)' in read(version, r".*/analysis/_npu_profiler\.py")
    assert "is_support_inf_nan" in defined(version, r"torch_npu/npu/utils\.py")


def test_the_remedy_for_gelu():
    old, new = (read(f"torch_npu-{each}", r"torch_npu/lib/libtorch_npu\.so") for each in ("2.7.1", "2.13"))
    assert b"TORCH_NPU_USE_COMPATIBLE_IMPL" in new and b"TORCH_NPU_USE_COMPATIBLE_IMPL" not in old
    assert "are_compatible_impl_enabled" in defined("torch_npu-2.13", r"torch_npu/npu/__init__\.py")
    assert all("npu_gelu" in schemas_in(f"torch_npu-{each}") for each in ("2.7.1", "2.13"))
