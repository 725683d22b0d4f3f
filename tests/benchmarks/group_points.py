"""group_points' cpu backend, checks included, against torch and one plain pass over the same bytes.

The backend puts large outputs on huge pages, so the fair peer is `gather` into the same kind of pages. The ratio to
`gather` on ordinary pages mostly measures how fast the machine maps memory. To hold an x86-64 processor to AVX2:

    ATEN_CPU_CAPABILITY=avx2 NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+f16c make bench ARGS=group_points
"""

import random
import statistics
from functools import partial
from types import SimpleNamespace

import pandas as pd
import torch
from numba.core import registry

import nbpkg
from nbpkg.kernels.pages import empty_on_huge_pages
from tests.benchmarks.peers import race

LARGE = [(32, 64, 64, 100, 50), (64, 512, 64, 100, 50), (16, 128, 1024, 256, 32), (8, 64, 16384, 2048, 32)]
ODD = [(64, 33, 64, 100, 50), (32, 67, 512, 128, 64), (16, 131, 1024, 256, 32), (8, 63, 16384, 2048, 32)]
SMALL = [
    (8, 3, 16384, 2048, 32),
    (16, 4, 1024, 256, 32),
    (16, 31, 64, 100, 50),
    (2, 31, 64, 16, 32),
    (2, 3, 64, 16, 8),
]


def rounds_for(elements):
    if elements > 10**8:
        return 7
    if elements > 10**6:
        return 15
    return 201


def ratios(shape):
    B, C, N, npoints, nsample = shape
    features, gradient = torch.randn(B, C, N), torch.empty(B, C, npoints, nsample).fill_(0.5)
    indices = torch.randint(N, (B, npoints, nsample), dtype=torch.int32)
    expanded = indices.view(B, 1, -1).long().expand(B, C, -1)  # torch is not charged for this
    context = SimpleNamespace(for_backwards=(indices, N))
    output = partial(empty_on_huge_pages, expanded.shape, torch.float32)
    rounds = rounds_for(gradient.numel())
    forward = {
        "ours": lambda: nbpkg.group_points(features, indices),
        "gather": lambda: features.gather(2, expanded),
        "huge": lambda: torch.gather(features, 2, expanded, out=output()),
        "plain": lambda: (output().fill_(1), features.sum()),
    }
    backward = {
        "ours": lambda: nbpkg.AdsGroupPoints.backward(context, gradient),
        "scatter": lambda: torch.zeros(B, C, N).scatter_add_(2, expanded, gradient.view(B, C, -1)),
        "plain": lambda: (gradient.sum(), empty_on_huge_pages(features.shape, torch.float32).fill_(1)),
    }
    forward_s, backward_s = race(forward, rounds), race(backward, rounds)
    return {
        "forward/plain": forward_s["ours"] / forward_s["plain"],
        "backward/plain": backward_s["ours"] / backward_s["plain"],
        "gather on the same pages/forward": forward_s["huge"] / forward_s["ours"],
        "scatter_add_/backward": backward_s["scatter"] / backward_s["ours"],
        "gather on ordinary pages/forward": forward_s["gather"] / forward_s["ours"],
        "forward ms": forward_s["ours"] * 1e3,
        "backward ms": backward_s["ours"] * 1e3,
    }


def drawn_calls(seed):
    """Yields calls of many shapes, dtypes and layouts, each with torch's equivalent, which also sums in float32."""
    choose = random.Random(seed).choice
    B, C = choose([1, 1, 2, 3, 8, 32]), choose([1, 2, 3, 3, 3, 4, 5, 6, 9, 16, 31, 64, 131])
    N = choose([16, 64, 1000, 4096, 16384, 10**5, 10**6])
    npoints, nsample = choose([16, 100, 512, 2048, 8192]), choose([1, 3, 16, 32, 64])
    dtype = choose([torch.float32] * 3 + [torch.float16, torch.bfloat16, torch.float64])
    if not 10**5 < B * C * max(N, npoints * nsample) < 10**7:
        return
    features, gradient = torch.randn(B, C, N).to(dtype), torch.randn(B, C, npoints, nsample).to(dtype)
    indices = torch.randint(N, (B, npoints, nsample), dtype=choose([torch.int32, torch.int64]))
    if choose([False, False, True]):
        features = features.mT.contiguous().mT
        gradient = gradient.contiguous(memory_format=torch.channels_last)
    expanded = indices.view(B, 1, -1).long().expand(B, C, -1)
    context, wide = SimpleNamespace(for_backwards=(indices, N)), torch.promote_types(dtype, torch.float32)

    def scatter():
        return (
            torch.zeros(B, C, N, dtype=wide).scatter_add_(2, expanded, gradient.flatten(2).to(wide)).to(dtype)
        )

    kind = "N over 16 times the indices" if 16 * npoints * nsample < N else "others"
    yield (
        kind,
        "forward",
        C,
        lambda: nbpkg.group_points(features, indices),
        lambda: features.gather(2, expanded),
    )
    yield kind, "backward", C, lambda: nbpkg.AdsGroupPoints.backward(context, gradient), scatter


def survey():
    rows = []
    for seed in range(1000):
        for kind, direction, channels, ours, torchs in drawn_calls(seed):
            took = race({"ours": ours, "torch": torchs}, 21)
            if took["ours"] > 0.2e-3:
                rows.append((kind, direction, channels, took["torch"] / took["ours"]))
    table = pd.DataFrame(rows, columns=["kind", "direction", "C", "ratio"])
    three = table.query("C == 3 and kind == 'others'").assign(kind="others, C = 3")
    ratios = pd.concat([table, three]).groupby(["kind", "direction"]).ratio
    return ratios.agg(calls="size", median="median", worst="min", under_09=lambda each: (each < 0.9).sum())


def main():
    features = registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    print(f"torch: {torch.backends.cpu.get_cpu_capability()}; numba: AVX-512 {'+avx512f' in features}")
    for shapes in (LARGE, ODD, SMALL):
        table = pd.DataFrame({str(shape): ratios(shape) for shape in shapes}).T
        if shapes is not SMALL:
            table.loc["geometric mean"] = table.apply(statistics.geometric_mean)
        print(table.to_string(float_format="{:.3g}".format))
    print("Drawn calls that take over 0.2 ms, as times torch's speed")
    print(survey().round(2).to_string())


if __name__ == "__main__":
    main()
