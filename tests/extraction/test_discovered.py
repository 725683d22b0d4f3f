import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nbpkg
from tests.miniature import assert_reproduces
from tests.small_net import TOKENS, Layer, Net


def rows(model, inputs, **options):
    table = nbpkg.profile(model, inputs, repeats=1, **options).table.set_index("block")
    assert table.params.sum() == sum(each.numel() for each in model.parameters())
    return table


def around(**layers):
    return {"embedding": 1, **layers, "final_norm": 1, "head": 1}


FAMILIES = {
    "llama": around(**{"model.layers": 4}),
    "qwen3-moe": around(**{"model.layers.0": 1, "model.layers.1-3": 3}),
    "gpt2": around(**{"transformer.h": 4}),
    "bert": {"embedding": 1, "bert.encoder.layer": 4, "head": 1},
    "vit": around(**{"vit.layers": 4}),
    "t5": around(
        **{"encoder.block.0": 1, "encoder.block.1-2": 2, "encoder.final_layer_norm": 1},
        **{"decoder.embed_tokens": 1, "decoder.block.0": 1, "decoder.block.1-2": 2, "other": 0},
    ),
    "hiera": around(
        **{
            f"hiera.encoder.stages.{at}": 1 for at in ("0.layers.0", "1.layers.0", "2.layers.0", "2.layers.1")
        },
        **{"hiera.encoder.stages.1.layers.1-2": 2},
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_transformers(name):
    model, inputs = nbpkg.example(
        name, micro_batch=2, **{} if name in ("vit", "hiera") else {"seq_length": 8}
    )
    assert rows(model, inputs)["count"].to_dict() == FAMILIES[name]
    assert_reproduces(model, inputs, nbpkg.extract(model, inputs))


def test_blocks_are_callable_and_compose():
    model, inputs = nbpkg.example("llama", seq_length=8)
    blocks, hidden = nbpkg.extract(model, inputs), None
    assert torch.equal(blocks["embedding"](), model.model.embed_tokens(inputs["input_ids"]))
    assert "self.self_attn(" in blocks["model.layers"].source
    for block in blocks.values():
        hidden = block(hidden)
    assert hidden.loss == model(**inputs).loss
    assert not blocks["final_norm"](torch.zeros(2, 8, 256)).any()


@settings(max_examples=15)
@given(st.lists(st.sampled_from([4, 8, 16]), min_size=1, max_size=6), st.integers(1, 3), st.randoms())
def test_nothing_is_dropped_and_only_like_layers_share_a_row(widths, times, random):
    model = Net(
        widths,
        random.choice([nn.Module.__call__, lambda f, x: f.forward(x), lambda f, x: f(x @ torch.eye(8))]),
        times,
    )
    for module in random.sample([model.words, *model.layers], random.randint(0, len(widths))):
        module.requires_grad_(False)
    table = rows(model, TOKENS)
    layers = table[table.index.str.startswith("layers")]
    assert sorted(layers["count"]) == sorted(widths.count(width) * times for width in set(widths))
    assert table.params[["embedding", "head", "other"]].tolist() == [80, 0, 3]
    with FlopCounterMode(display=False) as counter:
        model(**TOKENS).mean().backward()
    assert table.flops.sum() == counter.get_total_flops()


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_lands_in_each_layers_own_backward(reentrant):
    def call(layer, x):
        return checkpoint(layer, x, use_reentrant=reentrant)

    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        plain, saving = (
            nbpkg.profile(Net((16, 32), *more), TOKENS, repeats=1).layers for more in ([], [call])
        )
    layer = plain.layer.str.startswith("layers")
    assert saving.flops.tolist() == (plain.flops + plain.forward_flops * layer).tolist()
    assert saving.activation_bytes[layer].sum() < plain.activation_bytes[layer].sum() / 3


def test_transformers_own_checkpointing():
    model, inputs = nbpkg.example("llama", seq_length=16)
    plain = rows(model, inputs).loc["model.layers"]
    model.gradient_checkpointing_enable()
    saving = rows(model, inputs).loc["model.layers"]
    assert saving.flops > plain.flops and saving.activation_bytes < plain.activation_bytes / 5


def test_models_with_no_repeated_layer():
    x = {"input": torch.randn(3, 8)}
    plain = nn.Sequential(nn.Linear(8, 4), nn.ReLU(True), nn.Linear(4, 4), nn.ReLU(True), nn.Linear(4, 4))
    assert rows(plain, x)["count"].to_dict() == {"Linear 0": 1, "ReLU 1,3": 2, "Linear 2,4": 2, "loss": 1}
    assert rows(nn.Linear(8, 2), x).index.tolist() == ["model"]
    assert rows(Layer(), {"x": x["input"]}).index.tolist() == ["up", "down", "loss", "other"]
    stacked = nn.Sequential(nn.Linear(8, 8), Layer(), Layer(), nn.LayerNorm(8), nn.Linear(8, 2))
    assert rows(stacked, x)["count"].to_dict() == around(**{"Layer 1-2": 2})
    verdict = nbpkg.profile(torch.compile(stacked), x, repeats=1).verdict
    assert ("compiled", "warning") in [(each.code, each.level) for each in verdict.findings]


def test_stages_are_flattened_and_residual_layers_are_not():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 3])
    table = rows(transformers.ResNetModel(config), {"pixel_values": torch.randn(2, 3, 32, 32)})
    layers = table["count"].filter(like="stages").rename(lambda name: name.partition("stages.")[2])
    assert layers.to_dict() == {"0.layers": 2, "1.layers.0": 1, "1.layers.1-2": 2}


def test_a_class_with_no_source():
    scope = {"nn": nn, "Layer": Layer}
    exec("class Cell(Layer):\n  def forward(self, x): return self.down(self.up(x))", scope)
    blocks = nbpkg.extract(nn.Sequential(scope["Cell"](), scope["Cell"]()), {"input": torch.ones(8)})
    assert "not available" in blocks["Cell 0-1"].source


def test_a_model_that_is_not_deterministic_is_refused():
    generator = torch.Generator()
    with pytest.raises(nbpkg.Error, match="not deterministic"):
        nbpkg.extract(Net(call=lambda layer, x: layer(x) * torch.randn(8, generator=generator)), TOKENS)


def test_operators_belong_to_their_block(tmp_path):
    live = nbpkg.profile(
        Net((16, 16)), lambda size: {"tokens": torch.arange(size)}, grid={"size": [7, 9]}, repeats=1
    )
    with pytest.raises(nbpkg.Error, match="operators=True"):
        nbpkg.load(live.save(tmp_path / "a.json")).operators()
    table = live.operators("layers", size=7).table
    products = table.query("operator == 'aten::addmm'")
    assert sorted(products.shapes) == ["16;7,8;8,16", "8;7,16;16,8"] and set(products.calls) == {2}
    assert table.query("operator == 'aten::mm'").groupby("direction").calls.sum().to_dict() == {"backward": 8}
    assert table.time_ms.is_monotonic_decreasing
    assert nbpkg.load(live.save(tmp_path / "a.json")).operators("layers", size=7).table.equals(table)
