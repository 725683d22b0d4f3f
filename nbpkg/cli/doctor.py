"""`nbpkg doctor`, which checks the installation. Whatever can crash, torch included, runs in a child process."""

import json
import os
import platform
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from nbpkg.runtime.cann import AUTOLOAD, NO_CANN, cann_is_loadable
from nbpkg.runtime.processes import ChildProcess

_PACKAGES = ("torch", "torch_npu", "mx_driving", "megatron-core", "triton", "triton-ascend", "transformers")
_TIMEOUT_S = 900  # a card's first call may compile for minutes
_DEVICES = """
import json, nbpkg, torch
from nbpkg.runtime import devices
def about(kind):
    if reason := devices.why_absent(kind):
        return reason
    return f"{torch.get_device_module(kind).device_count()} × {devices.device_name(devices.choose_device(kind))}"
found = {kind: about(kind) for kind in devices.KINDS}
if not devices.why_absent("npu") and not torch.npu.utils.is_support_inf_nan():
    found["problem"] = (
        "This NPU saturates: an overflow gives the largest finite value and NaN gives 0, so no check sees them. "
        "On an A2 or A3, unset INF_NAN_MODE_ENABLE and INF_NAN_MODE_FORCE_DISABLE."
    )
print(json.dumps({"cuda_build": bool(torch.version.cuda), **found}))
"""
_PRIVATE_NAMES = """
import json, sys
from nbpkg.runtime import private
checks = {"torch": private.torch_problems, "megatron-core": private.megatron_problems}
for package in sys.argv[1:]:
    print("\\nchecked", json.dumps([package, checks[package]()]), flush=True)
"""
_TRIAL = """
import sys, nbpkg, torch
device = str(nbpkg.choose_device(sys.argv[1] or None))  # the doctor says itself why this is no NPU
layers = (torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(2))
print(nbpkg.profile(torch.nn.Sequential(*layers), {"input": torch.randn(8, 64)}, device=device, repeats=3), flush=True)
grid = {"C": [3, 16], "dtype": ["float32", "float16"], "direction": ["forward", "backward"]}
print(nbpkg.sweep("group_points", grid=grid, device=device))
"""


class Diagnosis(NamedTuple):
    """One line of the doctor's report."""

    topic: str
    text: str


class _Outcome(NamedTuple):
    printed: str
    failure: str  # empty if all went well


def _run(program: str, *arguments: str, **environment: str) -> _Outcome:
    """Runs a program in another Python, and returns what it printed, and why it failed if it did."""
    with ChildProcess(program, *arguments, env=environment, path=None) as child:
        code = child.wait(_TIMEOUT_S)
        if code is None:
            return _Outcome("", f"no answer in {_TIMEOUT_S} s")
        if code == 0:
            return _Outcome(child.stdout().strip(), "")
        errors = re.findall(r"^[\w.]*(?:Error|Exception): (.+)", child.stderr(), re.MULTILINE)
        return _Outcome(child.stdout().strip(), errors[-1] if errors else child.exit_reason())


def installed_versions() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _cann() -> str:
    home = Path(os.environ.get("ASCEND_HOME_PATH") or "/usr/local/Ascend/ascend-toolkit/latest")
    state = "loadable" if cann_is_loadable() else "not loadable"
    for file in [*home.glob("*/ascend_toolkit_install.info"), *home.glob("*/version.info")]:
        if version := re.search(r"(?im)^version=(.+)", file.read_text(errors="replace")):
            return f"{version[1]}, {state}"
    return state if state == "loadable" else "not found"


def mismatches(
    versions: dict[str, str], python: tuple[int, ...], cann: bool, cuda_build: bool
) -> Iterator[str]:
    """Yields a sentence for each way in which the installed versions do not fit, with its fix."""
    number = {name: tuple(map(int, re.findall(r"\d+", text)[:3])) for name, text in versions.items()}
    torch, plain = number.get("torch", ()), versions.get("torch", "").partition("+")[0]
    if torch < (2, 7):
        yield "nbpkg needs torch 2.7 or later. Install a CPU build of it, and the torch_npu of that number."
    if "torch_npu" in number:
        if number["torch_npu"] != torch:
            yield f"torch_npu {versions['torch_npu']} does not fit torch {plain}: pip install 'torch-npu=={plain}.*'"
        if cuda_build:
            yield "torch_npu refuses to load beside a CUDA build of torch. Install a CPU build of torch."
        if not cann:
            yield NO_CANN
        if "triton" in number and "triton-ascend" not in number:
            yield "This Triton cannot compile for an NPU. For the triton backend, replace it by triton-ascend."
    elif cann or "mx_driving" in number:
        yield f"torch_npu is missing. Run: pip install 'torch-npu=={plain}.*'"
    if "mx_driving" in number and not ((2, 6) <= torch < (2, 9) and python < (3, 12)):
        yield "mx_driving needs torch 2.6 to 2.8 and Python 3.11 at most. Use torch 2.7.1 and torch-npu 2.7.1.post2."
    if "triton" in number and "triton-ascend" in number:
        yield "triton and triton-ascend overwrite each other. Uninstall both, and install only one."
    if number.get("megatron-core", ()) >= (0, 17) and python < (3, 12):
        yield "megatron-core 0.17 and later need Python 3.12. Run: pip install megatron-core==0.16.1"


def check_private_names(packages: list[str], environment: dict[str, str]) -> list[Diagnosis]:
    """Tests the private APIs that nbpkg uses, in "torch" and perhaps "megatron-core"."""
    printed, failure = _run(_PRIVATE_NAMES, *packages, **environment)
    checked = dict(json.loads(line) for line in re.findall(r"(?m)^checked (.+)", printed))
    findings = [Diagnosis("problem", problem) for problems in checked.values() for problem in problems]
    if unchecked := [package for package in packages if package not in checked]:
        text = f"The private APIs of {' and '.join(unchecked)} cannot be checked: {failure}"
        findings.append(Diagnosis("problem", text))
    if working := [package for package, problems in checked.items() if not problems]:
        findings.append(Diagnosis("private APIs", f"Those of {' and '.join(working)} work."))
    return findings


def _check_devices(
    versions: dict[str, str], bare_failure: str, environment: dict[str, str]
) -> Iterator[Diagnosis]:
    printed, failure = _run(_DEVICES, **environment)
    devices = {} if failure else json.loads(printed.splitlines()[-1])
    cuda_build = devices.pop("cuda_build", False)
    for kind, about in devices.items():
        yield Diagnosis(kind, about)
    for problem in mismatches(versions, sys.version_info[:2], cann_is_loadable(), cuda_build):
        yield Diagnosis("problem", problem)
    if failure:
        yield Diagnosis("problem", f"torch does not load: {failure}. Reinstall it.")
    elif bare_failure:
        advice = f"Until that is fixed, set {AUTOLOAD}=0."
        yield Diagnosis("problem", f"A bare `import torch` fails: {bare_failure}\n{advice}")


def _try_out(device: str, environment: dict[str, str]) -> Iterator[Diagnosis]:
    printed, failure = _run(_TRIAL, device, **environment)
    for line in printed.splitlines():
        yield Diagnosis("trial", line)
    if failure:
        unusable = device and "Profile" not in printed
        yield Diagnosis("unusable" if unusable else "problem", failure)


def examine(device: str | None) -> Iterator[Diagnosis]:
    """Yields the report. The topic "unusable" comes only if the device that was asked for cannot be used."""
    versions = installed_versions()
    yield Diagnosis("python", f"{platform.python_version()} on {platform.machine()}")
    yield Diagnosis("CANN", _cann())
    for name in _PACKAGES:
        yield Diagnosis(name, versions.get(name, "not installed"))
    bare_failure = _run("import torch", **{AUTOLOAD: "1"}).failure
    environment = {AUTOLOAD: "0"} if bare_failure else {}
    packages = ["torch", "megatron-core"] if "megatron-core" in versions else ["torch"]
    with ThreadPoolExecutor(1) as pool:  # importing Megatron takes seconds, so the rest goes on meanwhile
        private_names = pool.submit(check_private_names, packages, environment)
        yield from _check_devices(versions, bare_failure, environment)
        yield from _try_out(device or os.environ.get("NBPKG_DEVICE", ""), environment)
        yield from private_names.result()
