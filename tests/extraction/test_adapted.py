"""What real sources do to a cut, each on a miniature."""

import functools
import inspect
import sys
import traceback
import types

import pytest
import torch
from torch import nn

import nbpkg
from nbpkg import ParamSource
from tests import miniature
from tests.miniature import Model, adapter, assert_reproduces, build, table


def check(model, inputs, adapters):
    blocks = nbpkg.extract(model, inputs, adapters=adapters)
    assert_reproduces(model, inputs, blocks)
    return blocks


@pytest.mark.parametrize("tied", [True, False])
def test_a_dropped_output_weight_is_recomputed(tied):
    blocks = check(*build(tied=tied), table(head={"end_key_word": "self.head.weight"}))
    assert "# recomputed" in blocks["head"].source
    assert "self.stack(" not in blocks["head"].source


def test_values_of_an_earlier_block_are_carried():
    blocks = check(*build(second_guess=True), table())
    assert "start=None,  # carried from 'embed'" in blocks["head"].source
    assert "self.words(tokens)" not in blocks["head"].source


def test_a_cut_that_drops_a_second_prediction_is_refused():
    model, inputs = build(second_guess=True)
    with pytest.raises(nbpkg.Error, match=r"block 'head'.*takes 'hidden'"):
        nbpkg.extract(model, inputs, adapters=table(head={"end_key_word": "self.guess("}))


def test_arguments_that_the_adapter_does_not_list_arrive():
    model, inputs = build()
    inputs |= {"gate": torch.rand(miniature.WIDTH, requires_grad=True), "smoothing": 0.2}
    check(model, inputs, table(layers={"input_source": [ParamSource("hidden", "start")]}))


@pytest.mark.parametrize("has_norm", [True, False])
def test_a_cut_inside_a_branch_keeps_its_guard_its_else_and_its_last_line(has_norm):
    model, inputs = build()
    model.stack.last_norm = model.stack.last_norm if has_norm else None
    inside = {"start_key_word": "self.last_norm(", "end_key_word": "self.last_norm("}
    blocks = check(model, inputs, table(layers={"end_key_word": "angles,"}, norm=inside))
    assert "hidden * 0.75" in blocks["layers"].source
    assert all(text in blocks["norm"].source for text in ("is not None", "+ 0.125", "else:"))


def test_an_unrelated_last_match_does_no_harm_and_comments_never_match():
    blocks = check(*build(), table())
    assert "hidden.clone()" in blocks["norm"].source
    assert "for layer" not in blocks["norm"].source


@pytest.mark.parametrize("keyword", ["comes after this loop", "Runs the layers", "not self.last_norm yet"])
def test_a_keyword_found_only_in_prose_is_missing(keyword):
    with pytest.raises(nbpkg.Error, match="contains the keyword"):
        check(*build(), table(norm={"start_key_word": keyword}))


def test_a_keyword_may_span_a_backslash():
    check(*build(), table(embed={"end_key_word": "angles = torch.arange("}))


@pytest.mark.parametrize("labels", [True, False])
def test_an_early_return_ends_the_chain(labels):
    model, inputs = build()
    inputs["labels"] = inputs["labels"] if labels else None
    takes = [ParamSource("logits"), ParamSource("labels", from_forward=False)]
    last = adapter("loss", "tests.miniature.Model", "cross_entropy", None, ["output"], takes, more=["logits"])
    head = {"start_key_word": "table =", "end_key_word": "return logits", "cut_mode": False}
    blocks = check(model, inputs, [*table(head=head | {"return_values": ["logits"]}), last])
    assert blocks.run().ndim == (0 if labels else 3)


def test_a_later_pipeline_stage_reads_its_input_tensor_and_counts_nothing():
    model, inputs = build(first_stage=False)
    model.stack.input_tensor = torch.randn(2, 5, miniature.WIDTH, requires_grad=True)
    blocks = nbpkg.extract(model, inputs, adapters=table())
    assert (model.stack.calls, model.stack.input_tensor.grad) == (0, None)
    assert_reproduces(model, inputs, blocks)


class Split(Model):
    """Its forward only calls helpers, and many values cross between them."""

    def _before(self, tokens):
        start = self.words(tokens)
        return start, torch.rand(tokens.shape[1], 1), None, torch.rand(()), start.mean()

    def _after(self, hidden, labels, shift):
        return (hidden @ self.words.weight.T + shift).gather(-1, labels[..., None])

    def forward(self, tokens, labels):
        prepared = self._before(tokens)
        (start, angles, _, gate) = prepared[:4]
        shift = prepared[4] if len(prepared) == 5 else None
        hidden = self.stack(start, angles, gate=gate)
        return self._after(hidden, labels, shift)


def test_a_forward_split_into_helpers():
    before_the_stack = {"start_key_word": "self.stack(", "end_key_word": None, "cut_mode": True}
    check(*build(Split), table(embed=before_the_stack))


STATE = {"scale": 1.0}


def sets_state(forward):
    @functools.wraps(forward)
    def wrapper(self, *args, **kwargs):
        self.stretch, STATE["scale"] = 0.5, 2.0
        try:
            return forward(self, *args, **kwargs | {"gate": 0.25}) * 3
        finally:
            STATE["scale"] = 1.0

    return wrapper


def bare(forward):
    def wrapper(*args, **kwargs):
        return forward(*args, **kwargs)

    return wrapper


def stack_forward(self, hidden, angles=None, *, gate=1.0):
    for layer in self.layers:
        hidden = layer(hidden, angles, gate) * SHRINK
    self.calls += 1
    return self.last_norm(hidden)


SHRINK = 0.5  # a global that the original's file does not have


@pytest.mark.parametrize("path", ["tests.miniature.Stack", f"{__name__}.stack_forward"])
def test_the_live_forward_is_cut_inside_its_wrappers(monkeypatch, path):
    monkeypatch.setattr(miniature.Stack, "forward", bare(stack_forward))
    monkeypatch.setattr(Model, "forward", sets_state(Model.forward))
    model, inputs = build(second_guess=True)
    where = {"source_method_path": [path]}
    blocks = nbpkg.extract(model, inputs, adapters=table(layers=where, norm=where))
    assert model.stretch == 1.0
    assert "SHRINK" in blocks["layers"].source
    assert blocks["embed"](inputs["tokens"])[1][2] == 1.0
    assert_reproduces(model, inputs, blocks)


def test_a_forward_replaced_on_the_instance():
    model, inputs = build()
    model.stack.forward = types.MethodType(stack_forward, model.stack)
    assert "SHRINK" in check(model, inputs, table())["layers"].source


def test_a_renamed_package_is_not_imported_when_the_model_runs_another(tmp_path, monkeypatch):
    (tmp_path / "patches_on_import.py").write_text("class Stack: ...")
    monkeypatch.syspath_prepend(tmp_path)
    check(
        *build(), table(layers={"source_method_path": ["patches_on_import.Stack", "tests.miniature.Stack"]})
    )
    assert "patches_on_import" not in sys.modules


def test_two_blocks_inside_one_with_and_every_kind_of_scope():
    offset = torch.randn(4)

    class Scoped(nn.Linear):
        __secret = 3

        def forward(self, x, /, *rest, **options):
            import math as maths

            notes, total = [], 0
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                y = super().forward(x) + offset
                total = total + y.sum()
                notes.append(
                    len("""a
                    b""")
                )
                y = y @ self.weight * self.__secret * options["by"]
            return y * maths.pi + total + sum(note for note in notes)

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Scoped(4, 4)

        def forward(self, x):
            return self.inner(x, 1, by=2)

    sys.modules[__name__].Scoped = Scoped
    path, y = f"{__name__}.Scoped", [ParamSource("y")]
    first = adapter("a", path, None, "notes.append", ["y"], [ParamSource("x", from_forward=False)], "inner")
    check(
        Outer(),
        {"x": torch.randn(3, 4)},
        [first, adapter("b", path, "y @", None, [], y, "inner", more=["y"])],
    )


class Prefixed(nn.Linear):
    def forward(self, x):
        penalty = 0
        y = x @ self.weight
        penalty = penalty + y.square().mean()
        return y.sum() + penalty


def test_a_kept_earlier_statement_does_not_overwrite_a_carried_value():
    path, x = f"{__name__}.Prefixed", [ParamSource("x", from_forward=False)]
    adapters = [
        adapter("a", path, None, "y.square", ["y"], x),
        adapter("b", path, "x @", "y.square", [], [ParamSource("y")], more=["y"], cut_mode=True),
    ]
    check(Prefixed(4, 4), {"x": torch.randn(3, 4)}, adapters)


def test_a_block_is_a_function_with_a_source_and_a_traceback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, inputs = build(second_guess=True)
    blocks = nbpkg.extract(model, inputs, adapters=table())
    assert blocks.names == ["embed", "layers", "norm", "head"]
    assert list(inspect.signature(blocks["layers"]).parameters) == ["hidden", "angles", "gate"]
    model.eval()
    start, angles = blocks["embed"](inputs["tokens"])
    hidden = blocks["norm"](blocks["layers"](start, angles))
    assert torch.equal(blocks["head"](hidden=hidden, labels=inputs["labels"]), model(**inputs))
    with pytest.raises(RuntimeError) as caught:
        blocks["norm"](torch.ones(3))
    frames = [(frame.name, frame.line) for frame in traceback.extract_tb(caught.tb)]
    assert ("norm", "hidden = self.last_norm(hidden)") in frames
    assert not list(tmp_path.iterdir())
    with pytest.raises(nbpkg.Error, match="Did you mean 'norm'"):
        blocks["nrom"]


def test_a_file_edited_after_import_is_noticed(tmp_path, monkeypatch):
    file = tmp_path / "edited.py"
    file.write_text(
        "import torch\nclass M(torch.nn.Linear):\n def forward(self, x):\n  return x @ self.weight\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = __import__("edited").M(2, 2)
    file.write_text("\n\n" + file.read_text())
    with pytest.raises(nbpkg.Error, match="edited after it was imported"):
        nbpkg.extract(model, {"x": torch.ones(2)}, adapters=[adapter("m", "edited.M", None, None, [], [])])
