"""The update, the training peak and what fills it, the largest batch, and MFU."""

import copy
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbpkg
from tests.benchmarks.peers import allocator_peak_from_nothing
from tests.step.training import classifier, classifying, plain_loop, training_peak_ratio


def profile(model, inputs, **options):
    return nbpkg.profile(model, inputs, repeats=1, **options)


def trained(kind, steps, **options):
    model, x, _ = classifier()
    optimizer = kind(model.parameters(), 1e-2, **options)
    for _ in range(steps):
        model(x).sum().backward()
        optimizer.step()
    return model, x, optimizer


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("kind", "options", "copies"),
    [
        (torch.optim.AdamW, {}, 2),
        (torch.optim.AdamW, {"fused": True, "amsgrad": True}, 3),
        (torch.optim.SGD, {"momentum": 0.9, "foreach": True}, 1),
        (torch.optim.Adagrad, {}, 1),
    ],
)
def test_the_optimizer_is_counted_and_left_as_it_was(kind, options, copies, steps, dtype):
    model, x, optimizer = trained(kind, steps, **options)
    scheduler, averaged = torch.optim.lr_scheduler.StepLR(optimizer, 1), []
    optimizer.register_step_post_hook(lambda *_: averaged.append(1))
    before = copy.deepcopy([optimizer.state_dict()["state"], model.state_dict()])
    attributes, groups = dict(vars(optimizer)), copy.deepcopy(optimizer.state_dict()["param_groups"])

    held = profile(model, x, optimizer=optimizer, dtype=dtype).peak_tensors()
    weights = sum(each.numel() for each in model.parameters()) * (2 if dtype else 4)
    assert held.query("kind == 'weight'")["bytes"].sum() == weights
    assert held.query("kind == 'optimizer state' and shape != ''")["bytes"].sum() == copies * weights

    torch.testing.assert_close([optimizer.state_dict()["state"], model.state_dict()], before, rtol=0, atol=0)
    assert optimizer.state_dict()["param_groups"] == groups and not averaged and scheduler.last_epoch == 0
    assert vars(optimizer).keys() == attributes.keys() and optimizer.state is attributes["state"]
    assert all(a is b for a, b in zip(optimizer.param_groups[0]["params"], model.parameters(), strict=True))


def test_the_update_is_timed_separately_and_mfu_leaves_recompute_out(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Slow(torch.optim.SGD):
        def step(self):
            now[0] += 0.003

    class Twice(nn.Linear):
        def forward(self, x):
            now[0] += 0.001
            return checkpoint(super().forward, x, use_reentrant=True)

    model, x = Twice(100, 100, bias=False), torch.randn(50, 100, requires_grad=True)
    result = profile(model, x, optimizer=Slow(model.parameters()))
    assert result.totals.loc[0, ["step_ms", "update_ms"]].tolist() == pytest.approx([1, 3])
    assert result.table.flops.sum() == 4e6
    row = result.mfu(peak_tflops=0.001).iloc[0]
    assert (row.model_flops, row.mfu, row.device) == (3e6, pytest.approx(0.75), "cpu")
    assert profile(model, x).mfu(0.006).loc[0, ["mfu", "timed"]].tolist() == [
        pytest.approx(0.5),
        "forward and backward",
    ]


def test_without_an_optimizer_the_result_says_what_it_left_out():
    model, x, _ = classifier()
    result = profile(model, x)
    assert "Weights and optimizer state are not counted" in repr(result)
    assert result.totals[["training_peak_bytes", "update_ms"]].isna().all(axis=None)
    assert not {"weight", "optimizer state"} & set(result.peak_tensors().kind)
    assert "not counted" not in repr(profile(model, x, optimizer=torch.optim.SGD(model.parameters())))
    with pytest.raises(nbpkg.Error, match="optimizer="):
        result.largest_batch(1)


def test_what_fills_the_peak_and_its_plot(tmp_path):
    model, inputs = nbpkg.example(
        "llama", hidden_size=32, intermediate_size=32, seq_length=64, vocab_size=4096
    )
    live = profile(model, inputs, optimizer=torch.optim.AdamW(model.parameters()))
    result = nbpkg.load(live.save(tmp_path / "a.json"))
    held, peak = result.peak_tensors(), result.totals.training_peak_bytes[0]
    largest = held.iloc[:3]  # the log-probabilities, and the two gradients of the loss that have their size
    assert set(largest.block) == {"head"} and set(largest["bytes"]) == {2 * 64 * 4096 * 4}
    assert sorted(largest.kind) == ["activation", "temporary", "temporary"]
    assert held["bytes"].sum() == peak and held["bytes"].is_monotonic_decreasing
    ax = result.plot(metric="memory")
    assert ax.collections[-1].get_paths()[0].vertices[:, 1].max() == pytest.approx(peak / 2**20, rel=0.001)
    assert [text.get_text().strip() for text in ax.texts[:3]] == ["forward", "backward", "update"]


def language_model(micro_batch):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "seq_length": 16}
    model, inputs = nbpkg.example("llama", micro_batch=micro_batch, **sizes)
    return model, inputs, torch.optim.AdamW(model.parameters())


def real_peak(micro_batch):
    def step(built):
        model, inputs, optimizer = built
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return allocator_peak_from_nothing(lambda: language_model(micro_batch), step)[1]


def test_the_largest_batch_fits_and_the_next_does_not():
    model, _, optimizer = language_model(1)
    grid = {"micro_batch": [2, 3]}
    result = profile(
        model, lambda micro_batch: language_model(micro_batch)[1], grid=grid, optimizer=optimizer
    )
    small, large = result.totals.training_peak_bytes
    assert large < 1.001 * small, "both are fullest in the update, so a line through them would never rise"
    row = result.largest_batch(memory_gib=40 / 1024).iloc[0]
    assert real_peak(row.micro_batch) <= 40 * 2**20 < real_peak(row.micro_batch + 1)
    assert row.source == "predicted from micro_batch 2, 3"
    assert result.largest_batch(memory_gib=1 / 1024).micro_batch[0] == 0


def test_a_contrastive_loss_is_not_extrapolated_linearly():
    def build(size):
        model = nn.Linear(8, 8)
        return plain_loop(model, torch.optim.SGD(model.parameters()), None, lambda: loss(model(batch(size))))

    def loss(features):
        return (features @ features.T).logsumexp(1).mean()

    def batch(batch_size):
        return torch.ones(batch_size, 8)

    training = build(1)
    two, three = (
        profile(training.model, batch, loss=loss, grid={"batch_size": sizes}, optimizer=training.optimizer)
        for sizes in ([8, 16], [8, 16, 32])
    )
    assert "faster than the batch" in two.largest_batch(2**-8).source[0]
    size = three.largest_batch(2**-8).batch_size[0]
    _, peak = allocator_peak_from_nothing(lambda: build(size), lambda each: each.step(lambda _: None))
    assert peak == pytest.approx(2**22, rel=0.02)


def weight_normed():
    model, x, y = classifier(width=256)
    for block in model[1:3]:
        nn.utils.weight_norm(block.up)
    return classifying(model, x, y)


def head_alone():
    model, x, y = classifier(width=256, batch=256)
    return classifying(model, x, y, torch.optim.AdamW(model[-1].parameters()))


def distilled():
    (model, x, _), teacher = classifier(width=64), classifier(width=256)[0].requires_grad_(False)

    def loss(output):
        return (output - teacher(x)).square().mean()

    return plain_loop(model, torch.optim.AdamW(model.parameters()), x, lambda: loss(model(x)), loss=loss)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("build", [weight_normed, head_alone, distilled])
def test_the_training_peak_has_what_is_easy_to_miss(build):
    assert training_peak_ratio(build) == pytest.approx(1, abs=0.02)


def test_a_prediction_never_passes_a_batch_that_ran_out_of_memory():
    model, _, _ = classifier()

    def batch(batch_size, width):
        torch.empty(2**50 if batch_size * width > 8 else 0)
        return torch.ones(batch_size, 6)

    grid = {"batch_size": [2, 4, 8], "width": [1, 2, 4]}
    rows = profile(model, batch, grid=grid, optimizer=torch.optim.SGD(model.parameters())).largest_batch(1)
    assert rows.batch_size[0] > 1000 and rows.batch_size[1] == 4
    assert rows.source[2].startswith("cannot tell") and rows.batch_size.isna()[2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: "adamw", "one of torch's or Megatron's"),
        (lambda model: torch.optim.SGD(copy.deepcopy(model).parameters()), "none of this model's"),
        (lambda model: torch.optim.LBFGS(model.parameters()), "optimizer's step fails.*closure"),
    ],
)
def test_an_optimizer_that_cannot_be_used(make, message):
    model, x, _ = classifier()
    with pytest.raises(nbpkg.Error, match=message):
        profile(model, x, optimizer=make(model))


def test_incomplete_flops_are_named_in_the_verdict():
    class Matcher(nn.Linear):
        def forward(self, x):
            return torch.linalg.qr(super().forward(x)).R

    result = profile(nn.Sequential(nn.Linear(6, 6), Matcher(6, 6)), torch.randn(8, 6))
    assert "FLOPs are incomplete in Matcher 1: nothing is counted for aten::linalg_qr" in repr(result)
    assert result.table.uncounted[0] == "" and "linalg_qr" in result.mfu(1).uncounted[0]
    assert profile(nn.LSTM(8, 16), torch.randn(5, 2, 8)).table.forward_flops.sum() == 30_720
