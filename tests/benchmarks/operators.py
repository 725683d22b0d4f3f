"""The operators of training on their whole acceptance grids: every suspect, and Liger-Kernel's kernels.

Name operators, or `liger`, to run only those.
"""

import os
import sys
import tempfile
import time
from importlib.util import find_spec

from tests.kernels.ops.suspects import OPERATORS
from tests.kernels.ops.trials import acceptance_cases, first_failure, sweep


def report(label, operator, implementation, grid=None):
    """Prints how a sound kernel fares, and returns whether no case rejects it."""
    start = time.process_time()
    result = sweep(operator, implementation, grid)
    counts = ", ".join(f"{count} {status}" for status, count in result.table.status.value_counts().items())
    print(f"  {label}: {counts}; {time.process_time() - start:.1f} s of CPU", flush=True)
    for row in result.failures.head(3).to_dict("records"):
        print("    ", *(f"{axis}={row[axis]}" for axis in result.meta["axes"]), "--", row["message"])
    return result.failures.empty


def try_suspects(operator):
    """Returns whether every sound kernel is accepted, and every broken one caught in each of its dtypes."""
    print(operator)
    module = OPERATORS[operator]
    accepted = [report("torch, with a cold cache", operator, "torch")]
    accepted += [report(style, operator, function) for style, function in module.CORRECT.items()]
    pairs = [(fault, dtype) for fault, broken in module.BROKEN.items() for dtype in broken.dtypes]
    missed = []
    for fault, dtype in pairs:
        function, shows, _ = module.BROKEN[fault]
        cases = acceptance_cases(operator, dtype=dtype, **shows) + acceptance_cases(operator, dtype=dtype)
        if not first_failure(operator, function, cases):
            missed.append(f"{fault} in {dtype}")
    print(
        f"  {len(module.BROKEN)} broken kernels: caught in {len(pairs) - len(missed)} of {len(pairs)} dtypes"
    )
    if missed:
        print("  missed:", "; ".join(missed))
    return all(accepted) and not missed


def ligers_kernels():
    """Returns them with our signatures. Those that write to their arguments get copies."""
    import liger_kernel.ops.rms_norm
    import triton.language
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.rope import LigerRopeFunction
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

    # The interpreter lacks CUDA's rsqrt, so it gets Triton's own, which Liger uses on an NPU.
    liger_kernel.ops.rms_norm.rsqrt = lambda x: triton.language.rsqrt(x)

    def rms_norm(x, weight, eps):
        return LigerRMSNormFunction.apply(x, weight, eps, 0.0, "llama", False)

    def swiglu(x):
        rows = x.flatten(0, 1)  # its backward takes two dimensions only
        return LigerFusedGateUpSiLUMulFunction.apply(rows).unflatten(0, x.shape[:2])

    def rotary(x, cos, sin, interleaved):
        if interleaved:
            raise NotImplementedError("Liger pairs halves")
        output, _ = LigerRopeFunction.apply(x.clone(), x.detach().clone(), cos[:, 0], sin[:, 0])
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient.clone())
        return output

    def cross_entropy(logits, target, ignore_index, reduction, label_smoothing):
        options = ignore_index, 0.0, label_smoothing, reduction
        return LigerCrossEntropyFunction.apply(logits.clone(), target, None, *options)[0]

    return {each.__name__: each for each in (rms_norm, swiglu, rotary, cross_entropy)}


def try_liger():
    if not (find_spec("liger_kernel") and find_spec("triton")):
        print("Liger-Kernel is skipped. To add it: pip install triton; pip install --no-deps liger-kernel")
        return
    print("Liger-Kernel, in Triton's interpreter")
    for operator, function in ligers_kernels().items():
        # The interpreter runs one row at a time, in Python.
        cases = [case for case in acceptance_cases(operator) if case["tokens"] < 10]
        for dtype in ("float32", "float16"):  # it has no arithmetic in bfloat16
            report(f"{operator} in {dtype}", operator, function, [c for c in cases if c["dtype"] == dtype])


def main():
    os.environ["TRITON_INTERPRET"] = "1"
    names = sys.argv[1:] or [*OPERATORS, "liger"]
    with tempfile.TemporaryDirectory() as os.environ["NBPKG_CACHE"]:
        held = [try_suspects(name) for name in names if name != "liger"]
        if "liger" in names:
            try_liger()
    if not all(held):
        sys.exit("A sound kernel was rejected, or a broken one got through.")


if __name__ == "__main__":
    main()
