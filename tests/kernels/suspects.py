"""Implementations of group_points: plausible broken ones, and correct ones that add in other orders."""

import torch

from nbpkg.kernels.ops.group_points.backends import gather
from nbpkg.kernels.ops.group_points.backends import scatter_add as add


def kernel(forward=gather, backward=add):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, features, indices):
            ctx.rest = indices, features.shape[2]
            return forward(features, indices)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.rest), None

    return Function.apply


def zeroed(tensor, *where):
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    tensor[where] = 0
    return tensor


def as_if_dense(tensor):
    """What a kernel reads if it takes the pointer and ignores the strides."""
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())[tensor.storage_offset() :]
    return memory[torch.arange(tensor.numel()) % len(memory)].view(tensor.shape)


def wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def overwriting(g, i, n):
    return g.new_zeros(*g.shape[:2], n).scatter_(
        2, i.flatten(1).long()[:, None].expand(-1, g.shape[1], -1), g.flatten(2)
    )


def in_the_input_dtype(g, i, n):
    sums = g.new_zeros(len(g), n, g.shape[1])
    for point, addend in zip(i.flatten(1).long().T, g.flatten(2).permute(2, 0, 1), strict=True):
        sums[torch.arange(len(g)), point] += addend
    return sums.transpose(1, 2)


def without_the_last_rows(g, i, n):
    rows = torch.arange(i.numel()).view(len(i), 1, *i.shape[1:])
    return add(g * (rows < i.numel() // 64 * 64), i, n)


def without_padding(g, i, n):
    repeats = zeroed(i == i[..., :1], ..., 0)
    return add(g * ~repeats[:, None], i, n)


def never_cleared(g, i, n):
    return add(g, i, n).where(add(torch.ones_like(g), i, n) > 0, 1e-4)


def sorting_its_indices(f, i):
    output = gather(f, i)
    i.copy_(i.sort().values)
    return output


def truncated(sums, dtype):
    cut = (sums.float().view(torch.int32) & -(2**16)).view(torch.float32) if dtype == torch.bfloat16 else sums
    return cut.to(dtype)


BROKEN = {
    "drops the channels after the last tile": kernel(
        backward=lambda g, i, n: add(zeroed(g, slice(None), slice(g.shape[1] // 8 * 8, None)), i, n)
    ),
    "stops at 1024 channels": kernel(lambda f, i: zeroed(gather(f, i), slice(None), slice(1024, None))),
    "stops at 64 batch entries": kernel(lambda f, i: zeroed(gather(f, i), slice(64, None))),
    "drops the rows after the last tile": kernel(backward=without_the_last_rows),
    "overwrites and does not add": kernel(backward=overwriting),
    "skips a ball's padding": kernel(backward=without_padding),
    "adds half types in their own precision": kernel(backward=in_the_input_dtype),
    "truncates bfloat16": kernel(backward=lambda g, i, n: truncated(add(wide(g), i, n), g.dtype)),
    "moves data through float16": kernel(lambda f, i: gather(f.half(), i).to(f.dtype)),
    "adds float64 in float32": kernel(backward=lambda g, i, n: add(g.float(), i, n).to(g.dtype)),
    "returns float32": kernel(lambda f, i: wide(gather(f, i))),
    "ignores the features' strides": kernel(lambda f, i: gather(as_if_dense(f), i)),
    "ignores the indices' strides": kernel(lambda f, i: gather(f, as_if_dense(i))),
    "ignores the gradient's strides": kernel(backward=lambda g, i, n: add(as_if_dense(g), i, n)),
    "uses the first entry's indices": kernel(lambda f, i: gather(f, i[:1].expand_as(i))),
    "keeps 16 bits of an index": kernel(lambda f, i: gather(f, i & 0xFFFF)),
    "keeps an index in a float32": kernel(lambda f, i: gather(f, i.float().long().clamp(max=f.shape[2] - 1))),
    "never reaches the last point": kernel(lambda f, i: gather(f, i.clamp(max=max(f.shape[2] - 2, 0)))),
    "leaves untouched points uncleared": kernel(backward=never_cleared),
    "loses negative gradients": kernel(backward=lambda g, i, n: add(g.relu(), i, n)),
    "flushes small gradients": kernel(backward=lambda g, i, n: add(g * (g.abs() > 1e-20), i, n)),
    "hides NaN": kernel(lambda f, i: gather(f, i).nan_to_num()),
    "gets one element wrong": kernel(
        backward=lambda g, i, n: add(zeroed(g, -1, -1, -1, -1) if g.numel() > 10**5 else g, i, n)
    ),
    "changes its indices": kernel(sorting_its_indices),
}


def shuffled(g, i, n):
    order = torch.randperm(i[0].numel())
    return add(g.flatten(2)[..., order, None], i.flatten(1)[:, order, None], n)


def in_partial_sums(g, i, n):
    parts = zip(wide(g).tensor_split(3, 2), i.tensor_split(3, 1), strict=True)
    return sum(add(part, points, n) for part, points in parts).to(g.dtype)


CORRECT = {
    "reversed": kernel(backward=lambda g, i, n: add(g.flip(2, 3), i.flip(1, 2), n)),
    "shuffled": kernel(backward=shuffled),
    "in partial sums": kernel(backward=in_partial_sums),
    "in float64": kernel(backward=lambda g, i, n: add(g.double(), i, n).to(g.dtype)),
}
