"""The fields of a Kernel, and what a sweep's verdict may claim."""

import numpy as np
import pytest
import torch

import nbpkg

BOTH = {"direction": ["forward", "backward"]}


def kernel(reference, inputs=lambda: torch.randn(4, 32), **fields):
    return nbpkg.Kernel("own", inputs=inputs, reference=reference, axes={}, **fields)


def sweep(own, implementation=None, grid=BOTH):
    return nbpkg.sweep(own, implementation=implementation or own.reference, grid=grid)


def statuses(*args, **options):
    return sweep(*args, **options).table.status.tolist()


def codes(result):
    return [each.code for each in result.verdict.findings]


def function(forward, backward=None):
    members = {"forward": staticmethod(forward)}
    if backward:
        members["backward"] = staticmethod(backward)
    return type("Own", (torch.autograd.Function,), members).apply


def test_a_function_with_no_backward_is_not_ok_unless_that_is_declared():
    doubled = function(lambda ctx, x: 2 * x)
    result = sweep(kernel(lambda x: x + x), doubled)
    assert result.table.status.tolist() == ["pass", "unsupported"] and not result.ok
    assert "nothing_judged" in codes(result)
    declared = sweep(kernel(lambda x: x + x, directions=["forward"]), doubled, None)
    assert declared.ok and set(declared.table.direction) == {"forward"}


def test_a_backward_with_nothing_to_compare_is_no_pass():
    result = sweep(kernel(lambda x: x.argmax(1)))
    assert result.table.status.tolist() == ["pass", "inconclusive"] and not result.ok
    assert result.verdict.status == "inconclusive" and "nothing to compare" in repr(result)


def test_a_dtype_with_no_real_pass_is_not_ok():
    own = kernel(torch.exp, tolerance={"bfloat16": (0.1, 0)})
    result = sweep(own, grid={"dtype": ["float32", "bfloat16"]})
    assert result.table.status.tolist() == ["pass", "inconclusive"]
    assert not result.ok and "nothing_judged" in codes(result) and "forward in bfloat16" in repr(result)


def test_an_empty_case_alone_proves_nothing():
    own = nbpkg.Kernel("own", inputs=lambda n: torch.randn(n), reference=torch.exp, axes={"n": [4, 0]})
    assert statuses(own, grid={"n": [4, 0]}) == ["pass", "pass"]
    assert not sweep(own, torch.zeros_like, {"n": [0]}).ok


@pytest.mark.parametrize("layout", ["padded", "strided", "offset"])
def test_a_write_around_a_view_is_caught(layout):
    def overrun(x):
        x.as_strided(
            [1], [1], x.storage_offset() + (x.shape[0] - 1) * x.stride(0) + 32 * x.stride(1) - past
        ).fill_(1)
        return x.exp()

    past = 1 if layout == "strided" else 0
    for fields in ({}, {"overwrites": [0]}):
        row = sweep(kernel(torch.exp, **fields), overrun, {"layout": layout}).table.iloc[0]
        assert (row.status, row.message) == ("fail", "memory outside argument 0 was written to")


def test_a_backward_may_overwrite_its_own_buffer():
    def forward(ctx, x):
        ctx.buffer = x.exp()
        return ctx.buffer.clone()

    result = sweep(kernel(torch.exp), function(forward, lambda ctx, gradient: ctx.buffer.mul_(gradient)))
    assert result.ok and result.table.deterministic.all()


def test_overwritten_arguments_must_be_declared():
    def forward(ctx, x):
        result = x * x
        ctx.slope = x.detach().mul_(2)
        return result

    squared = function(forward, lambda ctx, gradient: gradient.mul_(ctx.slope))
    assert "argument 0 was changed" in sweep(kernel(torch.square), squared).table.message[0]
    assert (
        "incoming gradient was changed"
        in sweep(kernel(torch.square, overwrites=[0]), squared).table.message[1]
    )
    grid = BOTH | {"layout": ["contiguous", "padded"], "grad_layout": ["contiguous", "transposed"]}
    assert set(statuses(kernel(torch.square, overwrites=[0, "gradient"]), squared, grid)) == {"pass"}


def test_what_the_reference_writes_is_compared():
    def add_to(total, x):
        total.add_(x)

    own = kernel(add_to, lambda: (torch.randn(32), torch.randn(32)), overwrites=[0], directions=["forward"])
    assert statuses(own, grid={}) == ["pass"]
    assert sweep(own, lambda total, x: None, {}).table.message[0].startswith("argument 0 is wrong")
    assert statuses(kernel(torch.Tensor.exp_, overwrites=[0])) == ["pass", "pass"]


def test_arguments_and_outputs_with_dtypes_of_their_own():
    def reference(x, scale):
        scaled = x.float() * scale
        return scaled.softmax(1).to(x.dtype), scaled.logsumexp(1)

    def inputs():
        return torch.randn(4, 32), torch.rand(32)

    seen, grid = set(), BOTH | {"dtype": "bfloat16"}
    own = kernel(reference, inputs, argument_dtypes={1: "float32"}, output_dtypes={1: torch.float32})
    assert (
        statuses(own, lambda x, scale: (seen.add(scale.dtype), reference(x, scale))[1], grid) == ["pass"] * 2
    )
    assert seen == {torch.float32}
    assert "`output_dtypes`" in sweep(kernel(reference, inputs), grid=grid).table.message[0]


def test_quantisation_may_be_one_off_once_that_is_declared():
    def quantised(x, nudge=0.0):
        return (x * 40 + nudge).round().clamp(-127, 127).to(torch.int8)

    lenient = kernel(quantised, tolerance={"int8": (0, 1)})
    assert statuses(kernel(quantised), lambda x: quantised(x, 0.2), {}) == ["fail"]
    assert statuses(lenient, lambda x: quantised(x, 0.2), {}) == ["pass"]
    row = sweep(lenient, lambda x: quantised(x, 2), {}).table.iloc[0]
    assert row[["status", "error", "allowed", "ratio"]].tolist() == ["fail", 2, 1, 2]


def test_another_valid_tie():
    def last_largest(x):
        indices = x.shape[1] - 1 - x.flip(1).argmax(1)
        return x.gather(1, indices[:, None])[:, 0], indices

    def tied():
        return torch.randint(3, (4, 32)).float()

    own = kernel(lambda x: x.max(1), tied, ties={1: lambda indices, x: x.gather(1, indices[:, None])})
    assert statuses(kernel(own.reference, tied), last_largest) == ["fail", "fail"]
    assert statuses(own, last_largest) == ["pass", "inconclusive"]
    assert statuses(own, lambda x: (x.amax(1), x.argmin(1)), {}) == ["fail"]
    assert statuses(own, lambda x: (x.amax(1), x.argmax(1) + 99), {}) == ["fail"]


def test_a_tie_does_not_allow_selecting_one_element_twice():
    def twice(x):
        return x.topk(2).values, x.argmax(1, keepdim=True).repeat(1, 2)

    ties = {1: lambda indices, x: x.gather(1, indices)}
    own = kernel(lambda x: x.topk(2), lambda: torch.ones(4, 32), ties=ties)
    assert sweep(own, twice, {}).table.message[0].endswith("twice")


def test_an_output_that_compiled_code_allocates_does_not_hold_the_reference():
    own = nbpkg.Kernel(
        "softmax", inputs=lambda n: torch.randn(1, n), reference=lambda x: x.softmax(-1), axes={"n": [8]}
    )
    grid = {"n": list(range(8, 400, 8))}
    result = nbpkg.sweep(own, implementation=lambda x: torch.ops.aten.empty_like(x), grid=grid)
    assert set(result.table.status) == {"fail"}


def test_the_second_call_does_not_find_a_right_result_in_freed_memory():
    seen = set()

    def writes_only_once(x):
        if x.shape in seen:
            return torch.ops.aten.empty_like(x)
        seen.add(x.shape)
        return [x.softmax(-1) for _ in range(30)].pop()

    own = nbpkg.Kernel(
        "softmax", inputs=lambda n: torch.randn(1, n), reference=lambda x: x.softmax(-1), axes={"n": [8]}
    )
    result = nbpkg.sweep(own, implementation=writes_only_once, grid={"n": list(range(8, 200, 8))})
    assert set(result.table.status) == {"fail"}


def test_a_row_that_is_never_written_fails_whatever_the_memory_held():
    def short(x):
        result = torch.empty_like(x)
        torch.exp(x[:-1], out=result[:-1])
        return result

    own, empty_like = kernel(torch.exp, lambda: torch.randn(256, 256)), torch.empty_like
    for seed in range(6):
        result = nbpkg.sweep(own, implementation=short, grid={"dtype": "float16"}, seed=seed)
        assert "256 of them involving NaN" in result.table.message[0]
    assert torch.empty_like is empty_like


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_finite_mask_does_not_hide_the_other_elements(fill):
    def masked(x):
        return x + torch.full((64, 64), fill, dtype=x.dtype).triu(1)

    own, grid = kernel(lambda x: masked(x * 0.3), lambda: torch.randn(64, 64)), {"dtype": ["fp32", "bf16"]}
    assert statuses(own, masked, grid) + statuses(own, grid=grid) == ["fail"] * 2 + ["pass"] * 2


def test_a_cast_to_float8_is_not_treated_as_rounding():
    row = sweep(kernel(lambda x: x.to(torch.float8_e4m3fn).to(x.dtype)), torch.clone, {}).table.iloc[0]
    assert row.status == "inconclusive" and "float8_e4m3fn" in row.message


def test_lists_keywords_and_none():
    def reference(parts, *, weight, scale):
        return torch.cat(parts) * weight * scale, None

    def named():
        return {"parts": [torch.randn(2, 16), torch.randn(3, 16)], "weight": torch.randn(16), "scale": 2}

    for own in [
        kernel(reference, named),
        kernel(reference, lambda: tuple(named().values()), keywords=["weight", "scale"]),
    ]:
        assert statuses(own, grid=BOTH | {"dtype": ["float32", "float16"]}) == ["pass"] * 4
        assert (
            "a tensor, not None" in sweep(own, lambda *a, **k: [reference(*a, **k)[0]] * 2).table.message[0]
        )

    def detaching(parts, **more):
        return reference([parts[0], parts[1].detach()], **more)

    assert (
        sweep(kernel(reference, named), detaching).table.message[1].startswith("gradient parts[1] is missing")
    )
    assert statuses(kernel(reference, named, differentiable=["weight"]), detaching) == ["pass", "pass"]


def test_a_custom_tolerance_or_comparison_must_be_able_to_fail():
    for fields in ({"tolerance": (1e-3, 0)}, {"compare": lambda a, b: torch.allclose(a, b, 1e-3, 0)}):
        assert statuses(kernel(torch.exp, **fields), lambda x: x.exp() * 1.0005) == ["pass"] * 2
        assert statuses(kernel(torch.exp, **fields), lambda x: x.exp() * 1.002) == ["fail"] * 2
    assert statuses(kernel(torch.exp, compare=torch.testing.assert_close), torch.sin) == ["fail"] * 2
    assert "zeros would also" in sweep(kernel(torch.exp, compare=lambda a, b: True)).table.message[0]
    assert "2% too large would also" in sweep(kernel(torch.exp, tolerance=(0.1, 0))).table.message[0]
    assert statuses(kernel(torch.exp, tolerance=(1e-3, 0)), lambda x: x * torch.nan) == ["fail"] * 2


def test_an_error_in_the_reference_is_inconclusive():
    def unfinished(x):
        raise NotImplementedError

    for reference, grid in [
        (unfinished, BOTH),
        (lambda x: np.exp(x.detach().numpy()), {"direction": "backward"}),
    ]:
        result = sweep(kernel(reference), torch.exp, grid)
        assert set(result.table.status) == {"inconclusive"} and result.failures.empty and not result.ok
        assert "reference_failed" in codes(result)


def test_under_inference_mode():
    with torch.inference_mode():
        assert statuses(kernel(torch.exp)) == ["pass", "pass"]


def test_a_users_reference_is_never_answered_from_a_cache():
    class Settings:
        scales = (2.0,)

    own = kernel(lambda x: x * Settings.scales[0])
    assert statuses(own, lambda x: x * 2, {}) == ["pass"]
    Settings.scales = (3.0,)
    assert statuses(own, lambda x: x * 2, {}) + statuses(own, lambda x: x * 3, {}) == ["fail", "pass"]


def test_an_axis_keeps_a_name_that_a_later_column_has():
    own = nbpkg.Kernel(
        "own", inputs=lambda ratio: torch.randn(32) * ratio, reference=torch.exp, axes={"ratio": [1]}
    )
    table = sweep(own, grid={"ratio": [1, 2]}).table
    assert table.ratio.tolist() == [1, 2] and table.ratio_.between(0, 1).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"directions": "forward"}, "must be a list"),
        ({"directions": ["sideways"]}, "'forward', 'backward' or both"),
        ({"tolerance": 1e-3}, r"\(rtol, atol\)"),
        ({"output_dtypes": ["float32"]}, "must be a dict"),
        ({"output_dtypes": {0: "flaot32"}}, "not a dtype"),
        ({"compare": "close"}, "must be a function"),
    ],
)
def test_bad_fields(fields, message):
    with pytest.raises(nbpkg.Error, match=message):
        kernel(torch.exp, **fields)


@pytest.mark.parametrize(
    "fields", [{"differentiable": [3]}, {"overwrites": ["bias"]}, {"argument_dtypes": {1: "fp32"}}]
)
def test_a_field_that_names_no_argument_is_an_error(fields):
    table = sweep(kernel(torch.exp, **fields)).table
    assert set(table.status) == {"error"} and "names the argument" in table.message[0]
