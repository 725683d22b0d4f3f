"""group_points' cpu back end, checks included, against torch and one plain pass over the same bytes."""

import statistics
from functools import partial
from types import SimpleNamespace

import pandas as pd
import torch

import nbpkg
from nbpkg.kernels.pages import empty_on_huge_pages
from tests.benchmarks.peers import race

LARGE = [(32, 64, 64, 100, 50), (64, 512, 64, 100, 50), (16, 128, 1024, 256, 32), (8, 64, 16384, 2048, 32)]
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
        "forward ms": forward_s["ours"] * 1e3,
        "gather/ours": forward_s["gather"] / forward_s["ours"],
        "gather on huge pages/ours": forward_s["huge"] / forward_s["ours"],
        "forward/plain": forward_s["ours"] / forward_s["plain"],
        "backward ms": backward_s["ours"] * 1e3,
        "scatter_add_/ours": backward_s["scatter"] / backward_s["ours"],
        "backward/plain": backward_s["ours"] / backward_s["plain"],
    }


def main():
    large = pd.DataFrame({str(shape): ratios(shape) for shape in LARGE}).T
    small = pd.DataFrame({str(shape): ratios(shape) for shape in SMALL}).T
    large.loc["geometric mean"] = large.apply(statistics.geometric_mean)
    print(pd.concat([large, small]).to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
