"""Runs a kernel on one case that it got wrong. It needs only torch and safetensors.

    python reproduce.py my_module:my_function [--device npu]

Plug in your kernel by naming it as above. Its module may be in this folder, in the current one or on PYTHONPATH.
Without a name, the "implementation" in case.json is used. That file also says what was wrong, and gives the arguments.
For a backward case the function must be differentiable, as the `apply` of a torch.autograd.Function is.

The exit code is 1 while the kernel is wrong, 0 once it is correct on this case, and 2 if this script cannot tell.
"""

import argparse
import json
import mmap
import pkgutil
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

CORRECT, WRONG, CANNOT_TELL = 0, 1, 2
HUGE_OFFSET = 2**31  # the first that an int32 cannot hold
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
Tensors = dict[str, torch.Tensor]


def decoded(value: Any, tensors: Tensors, devices: dict[str, str]) -> Any:
    """Returns an argument of case.json, in which whatever JSON lacks is written as {kind: content}."""
    if isinstance(value, list):
        return [decoded(each, tensors, devices) for each in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    decoders: dict[str, Any] = {
        "tensor": tensors.get,
        "tuple": tuple,
        "dict": dict,
        "float": float,
        "complex": complex,
        "slice": lambda parts: slice(*parts),
        "ellipsis": lambda _: ...,
        "torch": lambda name: getattr(torch, name),
        "device": lambda name: torch.device(devices.get(name.partition(":")[0], str(name))),
    }
    return decoders[kind](decoded(content, tensors, devices))


def flatten(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in flatten(each)]
    return [value if value is None else torch.as_tensor(value)]


def same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


def with_huge_strides(tensor: torch.Tensor, strides: list[int]) -> torch.Tensor:
    """Returns a copy that spans over 2³¹ elements, with as many before it for an offset that wraps to land in."""
    size = (HUGE_OFFSET + len(tensor) * strides[0]) * tensor.element_size()
    if tensor.is_cpu:  # only the pages that are written take memory
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE)
        with suppress(AttributeError, OSError):  # where huge pages are the default, each row would take one
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        buffer = torch.frombuffer(pages, dtype=torch.uint8)
    else:
        buffer = torch.empty(size, dtype=torch.uint8, device=tensor.device)
    return (
        tensor.new_empty(0).set_(buffer.untyped_storage(), HUGE_OFFSET, tensor.shape, strides).copy_(tensor)
    )


def run(kernel: Any, case: dict[str, Any], saved: Tensors, device: str) -> tuple[list[Any], list[str]]:
    """Calls the kernel. Returns the tensors to compare, and any writes to memory that it must not modify."""
    buffers, leaves, views = {}, {}, {}
    for name, spec in case["tensors"].items():  # each is a view of a buffer, which may have padding
        buffers[name] = saved[name].to(device, copy=True).flatten()
        buffer = buffers[name].detach().requires_grad_(name in case["gradients_of"] and spec["writable"])
        if buffer.requires_grad:  # autograd forbids writing to a leaf
            buffers[name] = buffer.clone()
        views[name] = buffers[name].as_strided(*spec["view"])
        leaves[name] = (
            buffer if buffer.requires_grad else views[name].requires_grad_(name in case["gradients_of"])
        )
        if "huge_strides" in spec:
            views[name] = with_huge_strides(views[name], spec["huge_strides"])
    arguments, keywords = decoded([case["arguments"], case["keywords"]], views, {case["device"]: device})
    outputs = flatten(kernel(*arguments, **keywords))
    if case["ignores_other_outputs"]:  # the kernel saves them for its backward
        outputs = [each if used else None for each, used in zip(outputs, case["outputs"], strict=False)]
    present = [each is not None for each in outputs]
    if present != case["outputs"] and any(present + case["outputs"]):
        raise ValueError(
            f"Which outputs are tensors, and not None, is {present}. It should be {case['outputs']}."
        )
    results = [each for each in outputs if each is not None] + [views[name] for name in case["written"]]
    if case["gradients_of"]:
        inexact = [each for each in results if each.is_floating_point() or each.is_complex()]
        pairs = [(each, views[name]) for each, name in zip(inexact, case["incoming"], strict=True)]
        used, incoming = zip(*[pair for pair in pairs if pair[0].requires_grad] or pairs, strict=True)
        names = case["gradients_of"]
        found = torch.autograd.grad(used, [leaves[name] for name in names], incoming, materialize_grads=True)
        results = [
            each.as_strided(*case["tensors"][name]["view"]) if case["tensors"][name]["writable"] else each
            for name, each in zip(names, found, strict=True)
        ]
    failures = [
        f"a result is on {each.device}" for each in results if each.device.type != device.split(":")[0]
    ]
    for name, spec in case["tensors"].items():
        before, after = saved[name].flatten().clone(), buffers[name].detach().cpu()
        if spec["writable"]:
            untouched = torch.ones(len(before), dtype=torch.bool)
            untouched.as_strided(*spec["view"]).fill_(False)
            before, after = before[untouched], after[untouched]
        if not same(before, after):
            failures.append(f"the kernel wrote where it may not, in or around {name}")
    return [each.detach().to("cpu", copy=True) for each in results], failures


def check_limits(got: torch.Tensor, spec: dict[str, Any], saved: Tensors) -> str:
    """Returns how a result exceeds its limits, or an empty string. With no limits, it must be exact."""
    name, limits = spec["name"], spec["limits"]
    exact = saved[f"expected: {name}"]
    if got.is_complex() and "rtol" not in limits:
        got, exact = torch.view_as_real(got.resolve_conj()), torch.view_as_real(exact)
    if got.shape != exact.shape:
        return "has another shape"
    good = (got == exact.to(got.dtype)) | (got.isnan() & exact.isnan())
    if "rtol" in limits:
        wide = torch.promote_types(exact.dtype, torch.float64)
        good |= torch.isclose(got.to(wide), exact.to(wide), limits["rtol"], limits["atol"])
    # An element may be the rounded value of any number within the bound of the exact one.
    if "bound" in limits:
        bound = saved[limits["bound"]].reshape(exact.shape)
        within = ((exact - bound).to(got.dtype) <= got) & (got <= (exact + bound).to(got.dtype))
        good |= (within | bound.isinf()) & exact.isfinite()
    if not good.all():
        at = tuple((~good).nonzero()[0].tolist())
        first = f"at {at} it is {got[at].item()}, not {exact[at].item()}"
        return f"is wrong in {int((~good).sum())} of {got.numel()} elements: {first}"
    if "rms_error" in limits:  # of each element, in a correct implementation
        finite = (got - exact).isfinite() & bound.isfinite()
        expected_error = saved[limits["rms_error"]].reshape(exact.shape)[finite]
        errors = ((got - exact)[finite] / expected_error).clamp(-limits["clamp"], limits["clamp"])
        signal = exact[finite] / expected_error
        bias, rms = errors @ signal / (signal @ signal), errors.square().mean().sqrt()
        if bias.abs() > limits["max_bias"]:
            return f"is biased by {bias:+.3%}, where rounding explains {limits['max_bias']:.3%}"
        if rms > limits["max_rms"] * (1 + finite.sum().rsqrt()):
            return f"has {rms:.1f} times the expected rounding error"
    return ""


def judge(got: torch.Tensor, spec: dict[str, Any], saved: Tensors) -> tuple[int, str]:
    name, earlier = spec["name"], saved.get(f"got: {spec['name']}")
    if spec["shape"] not in (None, list(got.shape)) or str(got.dtype) != spec["dtype"]:
        return WRONG, f"{name} is {got.dtype} {list(got.shape)}, not {spec['dtype']} {spec['shape']}"
    if earlier is not None and earlier.dtype == got.dtype and same(got, earlier):
        if spec["failure"]:
            return WRONG, f"{spec['failure']}, exactly as when it was exported"
    elif failure := check_limits(got, spec, saved):
        if spec["limits_decide"]:
            return WRONG, f"{name} {failure}"
        return CANNOT_TELL, f"{name} has changed, and only the sweep's own comparison can judge it"
    return (CANNOT_TELL, spec["inconclusive"]) if spec["inconclusive"] else (CORRECT, "")


def how_to_supply(case: dict[str, Any], saved: Tensors) -> str:
    shapes: Any = {name: f"{saved[name].dtype}{spec['view'][0]}" for name, spec in case["tensors"].items()}
    arguments, keywords = decoded([case["arguments"], case["keywords"]], shapes, {"npu": "cpu"})
    call = ", ".join([*map(str, arguments), *(f"{name}={value}" for name, value in keywords.items())])
    return f"Supply a function that takes ({call}):\n    python reproduce.py my_module:my_function"


def main() -> int:
    folder = Path(__file__).parent
    case = json.loads((folder / "case.json").read_text(encoding="utf-8"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kernel", nargs="?", default=case["implementation"], help="MODULE:FUNCTION")
    parser.add_argument("--device", default=case["device"])
    args = parser.parse_args()
    sys.path.append("")
    try:
        if args.device.startswith("npu"):
            import torch_npu  # noqa: F401
        torch.empty(0, device=args.device)
        saved = load_file(folder / "case.safetensors")
    except Exception as error:
        parser.error(f"cannot load the case on {args.device}: {error!r}")
    try:
        kernel = pkgutil.resolve_name(args.kernel)
    except Exception as error:
        cause = f"cannot be imported as {args.kernel} ({error!r})" if args.kernel else "is not in this folder"
        print(
            f"Case: {case['case']}\nFound: {case['found']}\nThe kernel {cause}. {how_to_supply(case, saved)}"
        )
        return CANNOT_TELL
    for name in case["complex"]:
        saved[name] = torch.view_as_complex(saved[name])
    try:  # twice, since a kernel may be broken by state that its first call left
        (first, failures), (second, more) = (run(kernel, case, saved, args.device) for _ in range(2))
    except (Exception, SystemExit):
        traceback.print_exc()
        return WRONG
    if case["deterministic"] and not all(map(same, first, second)):
        failures.append("two runs differ")
    findings = {(WRONG, failure) for failure in failures + more}
    findings |= {
        judge(got, spec, saved) for got, spec in zip(first + second, case["results"] * 2, strict=True)
    }
    for code, word in [(WRONG, "Wrong"), (CANNOT_TELL, "Cannot tell")]:
        if texts := sorted(text for found, text in findings if found == code):
            print(f"{word}: {'; '.join(texts)}.")
            return code
    print("Correct on this case.")
    return CORRECT


if __name__ == "__main__":
    sys.exit(main())
