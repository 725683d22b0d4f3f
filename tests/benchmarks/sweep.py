"""DrivingSDK's 72 backward cases: `sweep`, cold and warm, against NumPy inputs and a Python loop."""

import itertools
import os
import resource
import tempfile

import numpy as np
import psutil

import nbpkg
from tests.benchmarks.peers import seconds
from tests.kernels.grids import DRIVING_SDK


def by_python_loop():
    """Makes only the inputs and the reference: no kernel is run and nothing is compared."""
    sizes = (DRIVING_SDK[axis] for axis in ("B", "C", "N", "npoints", "nsample"))
    for B, C, N, npoints, nsample in itertools.product(*sizes):
        gradient = np.random.rand(B, C, npoints, nsample).astype(np.float32).transpose(0, 2, 3, 1)
        indices = np.random.randint(0, N, (B, npoints, nsample)).astype(np.int32)
        sums = np.zeros((B, C, N), np.float32).transpose(0, 2, 1)
        for b, p, s in itertools.product(range(B), range(npoints), range(nsample)):
            sums[b, indices[b, p, s], :] += gradient[b, p, s, :]


def sweep(grid):
    return seconds(lambda: nbpkg.sweep("group_points", grid=grid, device="cpu", progress=False).assert_ok())


def main():
    with tempfile.TemporaryDirectory() as os.environ["NBPKG_CACHE"]:
        print(f"acceptance grid: {sweep(None):.1f} s with imports and compiling, {sweep(None):.1f} s again")
        before = psutil.Process().memory_info().rss / 1e9
        cold, warm = sweep(DRIVING_SDK), sweep(DRIVING_SDK)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    loop = seconds(by_python_loop)
    print(f"72 cases: the loop takes {loop:.1f} s")
    print(f"cold: 1/{loop / cold:.1f} of that; warm: 1/{loop / warm:.1f}")
    print(f"peak memory: {peak:.2f} GB, which is {peak - before:.2f} GB more than before these cases")


if __name__ == "__main__":
    main()
