import copy
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import nbpkg
from nbpkg.cli import main
from tests.benchmarks.peers import allocator_peak
from tests.miniature import WIDTH, WORDS, batch, build, table


def profile(model, inputs, **options):
    return nbpkg.profile(model, inputs, **{"adapters": table(), "repeats": 3} | options)


def by_block(result):
    return result.table.set_index("block")


def levels(result):
    return {each.code: each.level for each in result.verdict.findings}


def test_counts_are_exact_and_the_same_every_time():
    model, inputs = build(second_guess=True)
    counted = ["count", "params", "flops", "activation_bytes", "peak_bytes"]
    first, *others = (by_block(profile(model, inputs))[counted] for _ in range(3))
    assert all(first.equals(other) for other in others)
    linear = WIDTH * WIDTH + WIDTH
    expected = {"embed": WORDS * WIDTH, "layers": 2 * linear, "norm": 2 * WIDTH, "head": 0, "other": linear}
    assert first.params.to_dict() == expected
    with FlopCounterMode(display=False) as counter:
        model(**inputs).backward()
    assert first.flops.sum() == counter.get_total_flops()
    assert first.activation_bytes["norm"] == 4 * 10 * (WIDTH + 2)  # its input, a mean and a deviation


def test_peak_memory_is_the_allocators():
    model, _ = build()
    inputs = batch(16, 64)
    measured = profile(model, inputs).totals.peak_bytes[0]
    assert measured == pytest.approx(allocator_peak(model, lambda: model(**inputs).backward()), abs=16)


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when a test says so."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return lambda ms: now.__setitem__(0, now[0] + ms / 1e3)


def test_each_time_lands_on_its_block_and_the_cold_call_is_separate(clock):
    model, inputs = build()
    durations = iter([600])
    model.stack.last_norm.register_forward_hook(lambda *_: clock(next(durations, 2)))
    model.stack.layers[0].mix.weight.register_hook(lambda _: clock(50))
    model.stack.last_norm.weight.register_hook(lambda _: clock(7))
    result = profile(model, inputs)
    rows = by_block(result)
    assert rows.forward_ms.tolist() == pytest.approx([0, 0, 2, 0])
    assert rows.backward_ms.tolist() == pytest.approx([0, 50, 7, 0])
    assert rows.cold_ms.tolist() == pytest.approx([0, 50, 607, 0])
    assert result.totals.loc[0, ["step_ms", "explained"]].tolist() == pytest.approx([59, 1])


@pytest.mark.parametrize(
    ("durations", "repeats", "spread"),
    [
        ([900, 460, 0, 400, 410], 1, 60),  # cold, equivalence check, peak, blocks, original model
        ([900, 460, 0, 400, 500, 400, 300], 2, 0),
        ([900, 460, 0, *[400, 500] * 3], 3, 0),
        ([900, 460, 0, *[200, 200] * 4], 4, 0),  # a quick step has its second and a half
    ],
)
def test_a_slow_step_is_timed_until_its_blocks_sum_to_it(clock, durations, repeats, spread):
    model, inputs = build()
    left = iter(durations)
    model.stack.last_norm.register_forward_hook(lambda *_: clock(next(left, 0)))
    result = profile(model, inputs, repeats=None)
    assert result.totals.repeats[0] == repeats
    assert by_block(result).forward_spread_ms["norm"] == pytest.approx(spread)


def test_one_timing_is_not_taken_to_be_free_of_noise(clock):
    def timed(*durations):
        model, inputs = build()
        left = iter(durations)
        model.stack.last_norm.register_forward_hook(lambda *_: clock(next(left, 0)))
        return profile(model, inputs, repeats=1)

    def change(*durations):
        return first.compare(timed(*durations)).set_index("block").change["norm"]

    first = timed(900, 400, 0, 400, 400)
    assert levels(first)["timed_once"] == "note" and "noisy" not in levels(first)
    noisy = timed(900, 400, 0, 400, 480)
    assert levels(noisy)["noisy"] == "warning" and noisy.ok
    assert change(900, 490, 0, 490, 490) == "noise"  # under a quarter
    assert change(900, 390, 0, 520, 520) == "noise"  # farther from its time in the equivalence check
    assert change(900, 520, 0, 520, 520) == "slower"


def test_the_median_and_spread_are_those_of_the_samples():
    result = profile(*build(), repeats=7)
    samples = result.samples.query("block == 'layers'").forward_ms
    row = by_block(result).loc["layers"]
    assert len(samples) == 7
    assert row.forward_ms == pytest.approx(samples.median())
    assert row.forward_spread_ms == pytest.approx(samples.quantile(0.75) - samples.quantile(0.25))


@pytest.mark.parametrize("make", [batch, lambda point: batch(**point)])
def test_a_grid(make):
    result = profile(build()[0], make, grid={"size": [1, 2], "length": np.array([3, 6])})
    assert result.totals[["size", "length"]].to_numpy().tolist() == [[1, 3], [1, 6], [2, 3], [2, 6]]
    flops = result.table.groupby(["size", "length"]).flops.sum()
    assert (flops / flops.iloc[0]).tolist() == [1, 2, 2, 4]
    assert len(result.measure(length=4, size=3).measure(size=1, length=3).totals) == 5


def test_half_precision_halves_activations():
    whole, half = (by_block(profile(*build(), dtype=dtype)) for dtype in ("fp32", torch.bfloat16))
    assert half.activation_bytes["layers"] * 2 == whole.activation_bytes["layers"]


def failing_at(size, error):
    model, _ = build()

    def hook(module, args):
        if len(args[0]) == size:
            error()

    model.stack.last_norm.register_forward_pre_hook(hook)
    return model


def interrupt():
    raise KeyboardInterrupt


def test_running_out_of_memory_is_a_row():
    result = profile(failing_at(2, lambda: torch.empty(2**50)), batch, grid={"size": [1, 2, 3]})
    assert result.totals.status.tolist() == ["ok", "out of memory", "ok"]
    assert result.table.query("size == 2").status.tolist() == ["out of memory"]
    assert levels(result)["out_of_memory"] == "warning" and result.ok
    nothing = profile(failing_at(2, lambda: torch.empty(2**50)), batch, grid={"size": [2]})
    assert levels(nothing) == {"out_of_memory": "fail"}
    assert "out of memory" in [text.get_text().strip() for text in result.plot().texts]


def test_an_interrupt_keeps_the_finished_points():
    result = profile(failing_at(3, interrupt), batch, grid={"size": [1, 2, 3, 4]})
    assert result.totals["size"].tolist() == [1, 2]
    assert levels(result)["interrupted"] == result.verdict.status == "inconclusive"


def test_findings_survive_another_point_and_a_file_and_reach_the_operators(tmp_path):
    class Optional(nn.Module):
        def __init__(self):
            super().__init__()
            self.always, self.large = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.large(self.always(x)) if len(x) > 1 else self.always(x)

    result = nbpkg.profile(Optional(), lambda size: torch.randn(size, 4), grid={"size": [1]}, repeats=1)
    wider = result.measure(size=2)
    for each in (wider, nbpkg.load(wider.save(tmp_path / "a.json")), wider.operators()):
        assert levels(each)["no_gradient"] == "warning"


def snapshot(model):
    modules = [
        (m.training, vars(m).get("forward"), list(m._forward_hooks), list(m._forward_pre_hooks), set(vars(m)))
        for m in model.modules()
    ]
    tensors = [
        (id(p), p.dtype, p.tolist(), p.grad is not None and p.grad.tolist()) for p in model.parameters()
    ]
    random_state = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    return modules, tensors, [b.tolist() for b in model.buffers()], model.stack.calls, random_state


@pytest.mark.parametrize("dtype", [None, "bf16"])
@pytest.mark.parametrize("error", [None, interrupt, lambda: 1 / 0])
def test_the_model_is_left_as_it_was(error, dtype):
    model = failing_at(2 if error else 0, error)
    model.stack.last_norm.register_forward_pre_hook(lambda *_: (random.random(), np.random.rand(), None)[-1])
    model.words.max_norm = 0.5  # changes weights in forward
    model.stack.layers[1].drop = nn.BatchNorm1d(5)
    model.words.weight.grad = torch.ones(WORDS, WIDTH)
    model.eval().stack.layers[0].train()
    inputs = batch()
    before, given = snapshot(model), copy.deepcopy(inputs)
    if error:
        with pytest.raises((KeyboardInterrupt, nbpkg.Error)):
            profile(model, inputs, dtype=dtype)
    else:
        with torch.no_grad():
            assert by_block(profile(model, inputs, dtype=dtype)).backward_ms.gt(0).all()
    assert snapshot(model) == before
    torch.testing.assert_close(inputs, given)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"dtype": "int8"}, "not a floating type"),
        ({"repeats": 0}, "`repeats` must be"),
        ({"grid": {"size": []}}, "no values"),
        ({"grid": {"sise": [1], "length": [2]}}, "does not fit"),
        ({"grid": {"count": [1]}}, "name of a result column"),
        ({"grid": {"size": range(10**12)}}, "limit"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(nbpkg.Error, match=message):
        profile(build()[0], batch, **options)


def test_plots_draw_the_table():
    result = profile(build()[0], batch, grid={"size": [1, 2]})
    ax = result.plot()
    drawn = {bars.get_label(): [bar.get_width() for bar in bars] for bars in ax.containers}
    rows = result.table.query("block == 'layers'")
    assert drawn["layers"] == pytest.approx((rows.forward_ms + rows.backward_ms).tolist())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("time (ms)", "size")
    single = profile(*build())
    assert [
        bar.get_width() for bar in single.plot(metric="params").containers[0]
    ] == single.table.params.tolist()


def test_compare_tells_change_from_noise(clock):
    results = []
    for norm_ms in (10, 20):
        model, inputs = build()
        jitter = random.Random(norm_ms)
        model.stack.last_norm.register_forward_hook(lambda *_, ms=norm_ms: clock(ms))
        model.words.register_forward_hook(lambda *_, jitter=jitter: clock(jitter.uniform(5, 15)))
        results.append(profile(model, inputs, repeats=9))
    both = results[0].compare(results[1]).set_index("block")
    assert both.change[["embed", "norm"]].tolist() == ["noise", "slower"]
    assert both.ratio["norm"] == pytest.approx(2)


def built():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), lambda size: {"input": torch.ones(size, 4)}


def test_the_command_saves_a_result_that_opens_anywhere(tmp_path):
    nbpkg.example("llama", hidden_size=32, num_hidden_layers=2)[0].save_pretrained(tmp_path / "model")
    out = str(tmp_path / "a.json")
    for name, grid, block in [
        (tmp_path / "model", "seq_length=4,8", "model.layers"),
        (f"{__name__}:built", "size=1,2", "Linear 0"),
    ]:
        assert main(["profile", str(name), "--grid", grid, "--repeats", "1", "-o", out]) == 0
        loaded = nbpkg.load(out)
        assert len(loaded.totals) == 2 and "aten::mm" in set(loaded.operators(block).table.operator)
        assert str(tmp_path) not in (tmp_path / "a.json").read_text()


@pytest.mark.slow
@pytest.mark.old_torch
def test_with_no_hub_the_example_has_random_weights_only_when_asked(monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", unreachable)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    with pytest.raises(nbpkg.Error, match="random_weights=True"):
        nbpkg.example("distilgpt2")
    model, inputs = nbpkg.example("distilgpt2", random_weights=True, micro_batch=1, seq_length=2)
    assert model.num_parameters() == 81_912_576
    assert levels(nbpkg.profile(model, inputs, repeats=1))["random_weights"] == "warning"
