"""The step that is checked is the one that training takes, and the verdict says what was left out."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nbpkg
from nbpkg.results.verdict import COMPILED
from tests.model_check.precision.models import Does, around, batch, codes, finding, squares, tiny, wrong


def test_nan_in_a_branch_that_only_training_takes():
    model = around(Does(lambda self, x: x + (-x.abs()).sqrt() if self.training else x)).eval()
    assert wrong(nbpkg.precision(model, batch()))[0] == ["1", "forward", "nan"]
    assert not model.training


DROPOUTS = {
    "module": lambda x: nn.Dropout(0.5)(x),
    "function": lambda x: functional.dropout(x, 0.5),
    "in place": lambda x: torch.dropout_(x.clone(), 0.5, True),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x, None, 0.5),
    "attention by keyword": lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_is_off(name):
    def twice(_, x):
        assert torch.equal(DROPOUTS[name](x), DROPOUTS[name](x))
        return x

    model = around(Does(lambda self, x: checkpoint(twice, self, x, use_reentrant=True)))
    assert nbpkg.precision(model, batch()).ok


RANDOM_LAYERS = {
    "drop path": lambda _, x: x * (0.9 + torch.rand(len(x), 1, dtype=x.dtype)).floor(),
    "noise": lambda _, x: x + torch.randn_like(x),
    "shuffle": lambda _, x: x[torch.rand(len(x), dtype=x.dtype).argsort()],
    "Python and NumPy": lambda _, x: x * random.random() + np.random.rand(),
    "slopes": lambda _, x: functional.rrelu(x, training=True),
}


@pytest.mark.parametrize("name", RANDOM_LAYERS)
def test_other_random_values_are_the_same_in_the_reference(name):
    model = around(Does(RANDOM_LAYERS[name]))
    assert nbpkg.precision(model, batch(2048, 16), dtype="bfloat16", modules="1").ok
    model[1].register_forward_hook(lambda _, __, x: x if x.dtype == torch.float64 else x * 1.05)
    assert nbpkg.precision(model, batch(), dtype="bfloat16").first_failure.module == "1"


@pytest.mark.parametrize("kind", ["torch", "python", "numpy", "out of reach"])
def test_a_model_with_its_own_generator_is_reported_as_nondeterministic(kind):
    hidden = random.Random(0)
    generator, draw = {
        "torch": (torch.Generator(), lambda own: torch.rand((), generator=own)),
        "python": (random.Random(0), lambda own: own.random()),
        "numpy": (np.random.default_rng(0), lambda own: own.random()),
        "out of reach": (None, lambda own: hidden.random()),
    }[kind]

    def layer_drop(self, x):
        for layer in self.layers:
            x = x if draw(self.generator) < 0.5 else x + layer(x)
        return x

    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))
    result = nbpkg.precision(around(Does(layer_drop, layers=layers, generator=generator)), batch())
    assert not result.ok and result.failures.empty and finding(result, "not_deterministic")


def test_near_ties_go_the_same_way():
    def route(self, x):
        scores = x @ self.codes
        return x + self.codes.T[scores.argmax(-1)] + self.codes.T[scores.topk(2).indices].sum(1)

    model = around(Does(route, codes=nn.Parameter(batch(16, 64))))
    result = nbpkg.precision(model, batch(512, 16), dtype="bfloat16", modules="1", loss=squares)
    assert result.ok and result.table.error[0] < 0.01


def test_wrong_integers_are_a_fault():
    pick = Does(lambda _, x: x.argmax(-1) if x.dtype == torch.float64 else x.argmin(-1))
    model = around(Does(lambda self, x: x * self.pick(x)[:, None], pick=pick))
    assert wrong(nbpkg.precision(model, batch())) == [["1.pick", "forward", "fail"]]


def test_a_gradient_that_is_cut_is_blamed_where_it_is_cut():
    trusted = around(nn.Tanh())
    model = copy.deepcopy(trusted)
    model[1].register_forward_hook(lambda _, __, x: x.detach())
    assert wrong(nbpkg.precision(model, batch(), reference=trusted)) == [["1", "backward", "fail"]]


def test_one_wrong_element_in_a_large_gradient():
    trusted = nn.Linear(256, 256)
    model, spike = copy.deepcopy(trusted), torch.zeros(256, 256)
    spike[200, 17] = 1e-3
    model.weight.register_hook(lambda gradient: gradient + spike)
    squares(trusted(batch(8, 256))).backward()
    first = nbpkg.precision(model, batch(8, 256), reference=trusted, loss=squares).first_failure
    assert first.tensor == "weight"
    assert first.error == pytest.approx(1e-3 / float(trusted.weight.grad.norm()), rel=0.1)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_around_a_shared_layer(reentrant):
    def forward(self, x):
        for _ in range(3):
            x = checkpoint(self.layer, x, use_reentrant=reentrant) if self.saving else self.layer(x)
        return x

    layer = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), Does(RANDOM_LAYERS["noise"]))
    trusted = around(Does(forward, layer=layer, saving=False))
    model = copy.deepcopy(trusted)
    model[1].saving = True
    assert nbpkg.precision(model, batch(), dtype="bfloat16").ok
    model[1].layer[1].register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 1.05,))
    result = nbpkg.precision(model, batch(), reference=trusted)
    assert wrong(result) == [["1.layer.1", "backward", "fail"]] and result.undecided.empty


def test_the_checkpoints_of_transformers_and_megatron():
    model, inputs = tiny("gpt2", layers=1)
    model.gradient_checkpointing_enable()
    assert nbpkg.precision(model, inputs).ok
    options = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    result = nbpkg.precision(*nbpkg.example("megatron-gpt", seq_length=8, num_layers=1, **options))
    backward = result.table[result.table.direction == "backward"]
    assert result.ok and "decoder.layers.0.mlp.linear_fc1" in set(backward.module)


@pytest.mark.parametrize("what", ["model", "function"])
def test_compiled_code_is_reported_as_not_run(what):
    def backend(graph, _):
        return lambda *args: [each * 1.5 for each in graph(*args)]

    function = torch.compile(lambda x: x.tanh(), backend=backend)
    models = {
        "model": torch.compile(around(nn.Tanh()), backend=backend),
        "function": around(Does(lambda _, x: function(x))),
    }
    assert finding(nbpkg.precision(models[what], batch()), COMPILED.code)


def test_modules_that_are_never_called_are_named():
    attention, spare = nn.MultiheadAttention(16, 2, dropout=0.5), around(nn.Tanh())
    model = Does(lambda self, x: self.attention(x, x, x)[0], attention=attention, spare=spare)
    result = nbpkg.precision(model, batch())
    assert result.ok and finding(result, "never_called").text.endswith(": spare.")
    assert COMPILED.code not in codes(result)
    assert finding(nbpkg.precision(model.requires_grad_(False), batch()), "no_backward")


def test_modules_may_write_to_what_they_are_given():
    def forward(self, x):
        x, notes = x.clone(), []
        for _ in range(2):
            self.note(x, notes)
        self.relu(x)
        assert len(notes) == 2 and x.min() == 0
        return x + sum(notes)

    note = Does(lambda _, x, notes: notes.append(x.tanh()))
    assert nbpkg.precision(around(Does(forward, note=note, relu=nn.ReLU(inplace=True))), batch()).ok


def test_a_model_that_writes_to_its_weights_has_them_restored():
    model = nn.Sequential(nn.Embedding(8, 16, max_norm=1.0), nn.Linear(16, 16), nn.BatchNorm1d(16))
    before = copy.deepcopy(model.state_dict())
    assert nbpkg.precision(model, torch.arange(8), loss=lambda y: y.exp().mean()).ok
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_output_in_a_dataclass_belongs_to_its_module():
    @dataclass
    class Output:
        value: torch.Tensor

    inner = Does(lambda _, x: Output(x.half().to(x.dtype)))
    model = around(Does(lambda self, x: self.inner(x).value, inner=inner))
    assert set(nbpkg.precision(model, batch()).failures.module) == {"1.inner"}
