import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nbpkg
from nbpkg import ParamSource
from tests.miniature import Model, adapter, assert_reproduces, build, table

SWAPPED = [ParamSource("hidden", "angles"), ParamSource("angles", "start")]
TOKENS_AS_LABELS = [ParamSource("hidden"), ParamSource("labels", "tokens", from_forward=False)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm": None}, "block 'head'.* takes 'hidden' from 'hidden' of block 'layers'"),
        ({"layers": {"end_key_word": "self.input_tensor"}}, "block 'norm'.*block 'layers'"),
        ({"layers": {"input_source": SWAPPED}}, "block 'layers'.* takes 'hidden'"),
        ({"layers": {"end_key_word": "self.last_norm("}}, "block 'norm'"),
        ({"head": {"input_source": TOKENS_AS_LABELS}}, "block 'head'.* takes 'labels' from 'tokens'"),
        ({"head": {"input_source": []}}, "block 'head'"),
        ({"embed": {"return_values": ["strat"]}}, "Adapter 'embed'.*Did you mean 'start'"),
        ({"layers": None}, "Adapter 'norm'.*'hidden'.*none returns it"),
        ({"norm": {"module_path": "stak"}}, "Adapter 'norm'.*Did you mean 'stack'"),
        ({"norm": {"source_method_path": ["nowhere.Stack"]}}, "(?s)Adapter 'norm'.*nowhere.Stack"),
        ({"norm": {"input_source": [ParamSource("hiden")]}}, "Adapter 'norm'.*Did you mean 'hidden'"),
        ({"norm": {"end_key_word": "self.input_tensor"}}, "Adapter 'norm'.*comes before"),
        ({"norm": {"return_values": "hidden"}}, "must be a list"),
        ({"norm": {"block_name": "head"}}, "Two adapters are named 'head'"),
    ],
)
def test_a_wrong_adapter_is_refused_by_name(changes, message):
    with pytest.raises(nbpkg.Error, match=message):
        nbpkg.extract(*build(), adapters=table(**changes))


def test_a_missing_keyword_comes_with_the_nearest_lines():
    with pytest.raises(nbpkg.Error) as caught:
        nbpkg.extract(*build(), adapters=table(layers={"end_key_word": "self.call += 1"}))
    assert all(
        t in str(caught.value) for t in ("'layers'", "'self.call += 1'", "miniature.py", "self.calls += 1")
    )


def test_work_done_twice_is_refused_though_the_numbers_agree():
    model, inputs = build()
    for layer in model.stack.layers:
        layer.drop.p = 0
    with pytest.raises(nbpkg.Error, match=r"block 'head' runs stack\.layers\.0\.mix again"):
        nbpkg.extract(model, inputs, adapters=table(head={"input_source": []}))


class Between(Model):
    """Does something between its stack and its head, which the table leaves out."""

    def forward(self, tokens, labels):
        start, angles = self.words(tokens), torch.ones(1)
        hidden = self.stack(start, angles)
        hidden = self.between(hidden)
        return hidden @ self.words.weight.T


def skipping(between):
    model, inputs = build(Between)
    model.between = between
    changes = {"embed": {"end_key_word": "torch.ones"}, "head": {"end_key_word": "self.between"}}
    return nbpkg.extract(model.eval(), inputs, adapters=table(**changes))


def test_a_fault_in_backward_alone_is_refused():
    with pytest.raises(nbpkg.Error, match=r"backward goes wrong in block 'norm'.*last_norm"):
        skipping(torch.Tensor.detach)


def test_a_one_bit_difference_is_refused_on_a_cpu():
    with pytest.raises(nbpkg.Error, match="do not reproduce"):
        skipping(lambda hidden: hidden * (1 + 2**-23))


def test_dropout_is_on_even_for_a_model_in_eval_mode():
    with pytest.raises(nbpkg.Error, match="do not reproduce"):
        skipping(nn.Dropout(0.5))


def noisy(size, **changes):
    """A model whose sums come out differently every time, as they do with atomic adds."""
    model, inputs = build()
    noise = torch.Generator().manual_seed(0)
    model.words.register_forward_hook(
        lambda m, a, out: out * (1 + size * torch.randn(out.shape, generator=noise))
    )
    return nbpkg.extract(model, inputs, adapters=table(**changes))


def test_a_nondeterministic_model_passes_within_rounding_and_no_further():
    assert noisy(1e-7).proof == "within rounding"
    with pytest.raises(nbpkg.Error, match="do not reproduce"):
        noisy(1e-7, norm=None)
    with pytest.raises(nbpkg.Error, match="not deterministic"):
        noisy(0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, i: nbpkg.extract(print, i), "must be a torch.nn.Module"),
        (lambda m, i: nbpkg.extract(m, 1, adapters=table()), "must be a dict"),
        (lambda m, i: nbpkg.extract(m, {"token": 1}, adapters=table()), "model itself fails.*'token'"),
        (lambda m, i: nbpkg.extract(m, i, adapters=[]), "at least one"),
        (lambda m, i: nbpkg.extract(m, i, adapters=table(), loss=lambda x: x.repeat(2)), "one element"),
        (lambda m, i: nbpkg.extract(m, i, adapters=table(), loss=lambda x: x * torch.nan), "loss is nan"),
        (lambda m, i: nbpkg.extract(m.to("meta"), i, adapters=table()), "meta device"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(nbpkg.Error, match=message):
        call(*build())


_files = itertools.count()


@given(st.integers(0, 10**6))
def test_any_split_of_any_forward_reproduces_it(tmp_path_factory, seed):
    """Random programs, cut at random statements, with no variable declared: data flow must find them all."""
    draw = random.Random(seed)
    lines, steps = ["a = b = c = x"], itertools.count()

    def statement(indent, depth):
        target, left, right = (draw.choice("abc") for _ in range(3))
        kind = draw.choice(["plain"] * 3 + ["if", "with", "for"] * (depth < 2))
        if kind == "plain":
            lines.append(f"{indent}{target} = self.f({left}, {right}, step={next(steps)},)")
            return
        opening = {"if": f"if {draw.random() < 0.5}:", "with": "with nullcontext():", "for": "for _ in 'ab':"}
        for header in [opening[kind], *["else:"] * (kind == "if" and draw.random() < 0.5)]:
            lines.append(indent + header)
            for _ in range(draw.randint(1, 2)):
                statement(indent + " ", depth + 1 + (kind == "for"))

    starts = []
    for _ in range(draw.randint(2, 6)):
        lines.append(f"b = self.f(b, a, step={(mark := next(steps))},)")
        starts.append(f"step={mark},")
        statement("", 0)
    name, folder = f"program_{next(_files)}", tmp_path_factory.mktemp("programs")
    (folder / f"{name}.py").write_text(
        "import torch\nfrom contextlib import nullcontext\nclass M(torch.nn.Linear):\n"
        " def f(self, p, q, step): return torch.tanh(p @ self.weight) + q * torch.rand(())\n"
        " def forward(self, x):\n" + "".join(f"  {line}\n" for line in [*lines, "return a + b * c"])
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        model, inputs = __import__(name).M(3, 3), {"x": torch.randn(2, 3)}
    seam = draw.choice(starts[1:])
    before = adapter("before", f"{name}.M", seam, None, [], [], cut_mode=True)
    blocks = nbpkg.extract(
        model, inputs, adapters=[before, adapter("after", f"{name}.M", seam, None, [], [])]
    )
    assert_reproduces(model, inputs, blocks)
    assert "recomputed" not in blocks["after"].source
