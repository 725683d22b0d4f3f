from functools import partial
from itertools import product

import torch

from tests.kernels.ops.suspects import parts
from tests.kernels.ops.suspects.parts import BACKWARD, HALVES, by_hand, rounded


def corner_by_corner(value, shapes, starts, locations, weights, total=torch.sum, fault=None):
    """Visits a point's four pixels in turn, and adds to the value's gradient one sample after another."""
    dtype, (batch, keys, heads, head_dim) = value.dtype, value.shape
    if fault == "swaps height and width":
        shapes = shapes.flip(1)
    if fault == "starts every level at 0":
        starts = torch.zeros_like(starts)
    height, width = shapes[:, :1], shapes[:, 1:]
    origin = torch.arange(batch).view(-1, 1, 1, 1, 1) * keys * heads + torch.arange(heads).view(-1, 1, 1)

    def pixels(location, size):
        if fault != "gives NaN for a location of inf":
            location = location.nan_to_num(posinf=9, neginf=-9)
        place = location * (size - 1) if fault == "aligns corners" else location * size - 0.5
        return rounded(place, dtype) if fault == "finds pixels in the dtype" else place

    def sides(place):
        low = place.trunc() if fault == "rounds towards zero" else place.floor()
        high = place.ceil() if fault == "takes the ceiling for the next pixel" else low + 1
        return [(low.long(), high - place, -1), (high.long(), place - low, 1)]

    def add_rows(sums, rows, addends):
        if fault == "overwrites where points meet":
            return sums + torch.zeros_like(sums).index_copy(0, rows, addends)
        if fault != "adds to the value's gradient in the dtype":
            return sums.index_add(0, rows, addends)
        for some, part in zip(rows.split(16), addends.split(16), strict=True):
            sums = rounded(sums.index_add(0, some, part), dtype)
        return sums

    def kernel(value, locations, weights):
        table, corners = value.reshape(-1, head_dim), []
        across, down = sides(pixels(locations[..., 0], width)), sides(pixels(locations[..., 1], height))
        for (x, share_x, sign_x), (y, share_y, sign_y) in product(across, down):
            inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
            if fault == "reads into the next row":
                inside = (x >= 0) & (x <= width) & (y >= 0) & (y < height)
            if fault == "repeats the border":
                x, y, inside = x.clamp(min=0).minimum(width - 1), y.clamp(min=0).minimum(height - 1), True
            key = (starts[:, None] + y * width + x).clamp(0, keys - 1)
            if fault == "counts pixels in float16":
                key = key.half().long().clamp(max=keys - 1)
            slopes = torch.stack([sign_x * share_y * inside, sign_y * share_x * inside], -1)
            corners.append((origin + key * heads, share_x * share_y * inside, slopes))
        samples = sum(table[rows] * share[..., None] for rows, share, _ in corners)

        def backward(gradient):
            gradient = gradient.unflatten(2, (heads, 1, 1, head_dim))
            grad_table, grad_locations = torch.zeros_like(table), 0
            for rows, share, slopes in corners:
                addends = gradient * (share * weights)[..., None]
                grad_table = add_rows(grad_table, rows.flatten(), addends.reshape(-1, head_dim))
                grad_locations += slopes * (total(table[rows] * gradient, -1) * weights)[..., None]
            if fault != "forgets the size in the location's gradient":
                grad_locations *= shapes.flip(1)[:, None]
            return grad_table.view(value.shape), grad_locations, total(samples * gradient, -1)

        output = total((samples * weights[..., None]).flatten(3, 4), 3).flatten(2)
        return output * (1.01 if fault == "is 1% too large" else 1), backward

    return by_hand(kernel, value, locations, weights)


CORRECT = {
    "corner by corner": corner_by_corner,
    "serial sums": partial(corner_by_corner, total=parts.serial_sum),
    "split sums": partial(corner_by_corner, total=parts.split_sum),
}
BROKEN = parts.faults(
    corner_by_corner,
    {
        "swaps height and width": {},
        "starts every level at 0": {},
        "aligns corners": {},
        "finds pixels in the dtype": {"width": 200},
        "rounds towards zero": {"locations": "beyond"},
        "takes the ceiling for the next pixel": {"locations": "centres"},
        "reads into the next row": {"locations": "beyond"},
        "repeats the border": {"locations": "beyond"},
        "gives NaN for a location of inf": {"locations": "infinite"},
        "counts pixels in float16": {"width": 200},
        "is 1% too large": {},
        "overwrites where points meet": BACKWARD | {"locations": "crowded"},
        "adds to the value's gradient in the dtype": BACKWARD | {"queries": 2500},
        "forgets the size in the location's gradient": BACKWARD,
    },
    {"finds pixels in the dtype": HALVES, "adds to the value's gradient in the dtype": HALVES},
)
