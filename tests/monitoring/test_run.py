"""What one watched run shows, and that watching changes nothing."""

import errno
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import nbpkg
from tests.monitoring.jobs import Language, Vision, at, codes, train

OPTIMIZERS = {
    "AdamW": (optim.AdamW, {}),
    "fused AdamW": (optim.AdamW, {"fused": True, "weight_decay": 0.1}),
    "Adam": (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "foreach": True}),
    "SGD": (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    "dampened SGD": (optim.SGD, {"momentum": 0.9, "dampening": 0.5, "maximize": True}),
}


def where(run):
    return run.faults[["code", "step", "stage", "name"]].to_numpy().tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_healthy_run_passes_and_is_bit_identical(name, dtype, tmp_path):
    optimizer, settings = OPTIMIZERS[name]
    job = partial(
        train, steps=12, optimizer=optimizer, settings=settings, dtype=dtype, model_options={"dropout": 0.1}
    )
    (losses, model), (plain_losses, plain) = job(tmp_path), job(None)
    assert losses == plain_losses and all(map(torch.equal, model.parameters(), plain.parameters()))
    run = nbpkg.load(tmp_path)
    assert run.ok, run
    assert run.table.loss.tolist() == pytest.approx(losses)


def test_the_table_has_the_jobs_own_figures(tmp_path, monkeypatch):
    norms, clip = [], nn.utils.clip_grad_norm_
    monkeypatch.setattr(nn.utils, "clip_grad_norm_", lambda *args: norms.append(clip(*args).item()))
    losses, _ = train(tmp_path, 6, clip=0.25, micro_batches=2)
    run = nbpkg.load(tmp_path)
    assert run.table.loss.tolist() == pytest.approx(losses)
    assert run.table.grad_norm.tolist() == pytest.approx(norms, rel=1e-4)
    assert run.table.clipped_grad_norm.tolist() == pytest.approx([0.25] * 6, rel=1e-4)
    assert run.table.lr.tolist() == pytest.approx([4e-4, 8e-4, 1.2e-3, 1.6e-3, 2e-3, 2e-3])
    assert (run.meta["model"], run.meta["micro_batches"], run.meta["device"]) == ("Language", 2, "cpu")
    assert nbpkg.load(run.save(tmp_path / "saved.json")) == run and run.plot().lines and run.explore()


def poison_the_output(model, _):
    model.layers[1].mlp[1].bias.data[3] = 3e38
    model.layers[1].mlp[3].weight.data[:, 3] = 10


def poison_the_gradient(model, _):
    def hook(_, __, output):
        output.register_hook(lambda gradient: gradient / 0 * 0)

    model.layers[1].attention.q.register_forward_hook(hook)


NANS = {
    "batch": (
        {"kind": Vision, "each_step": at(7, lambda _, batch: batch[0][2, 1, 5].fill_(torch.inf))},
        7,
        "input",
    ),
    "forward": ({"each_step": at(7, poison_the_output)}, 7, "layers.1.mlp.1"),
    "backward": ({"each_step": at(7, poison_the_gradient)}, 7, "layers.1.attention.q"),
    "update": (
        {"settings": {"eps": 0}},
        0,
        "embedding.weight",
    ),  # 0 / 0, for tokens that are not in the batch
}


@pytest.mark.parametrize("stage", NANS)
def test_the_first_nan_is_located(stage, tmp_path):
    options, step, name = NANS[stage]
    train(tmp_path, 10, **options)
    run = nbpkg.load(tmp_path)
    assert where(run) == [["nonfinite", step, stage, name]] and codes(run) == {"nonfinite"}
    if stage != "update":
        (batch,) = run.nan_batch()
        kind = options.get("kind", Language)
        assert torch.equal(next(iter(batch.values()))[0], kind.batch(step)[0][0])


def test_a_nan_in_the_last_update_and_one_that_ends_the_job_are_seen(tmp_path):
    train(tmp_path / "last", 1, settings={"eps": 0})
    assert where(nbpkg.load(tmp_path / "last"))[0] == ["nonfinite", 0, "update", "embedding.weight"]
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    with pytest.raises(FloatingPointError), nbpkg.watch(tmp_path / "raised"):
        if model(torch.full([1, 2], torch.nan)).isnan():
            raise FloatingPointError
    assert where(nbpkg.load(tmp_path / "raised")) == [["nonfinite", 0, "batch", "input"]]


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_is_no_fault(fused, tmp_path):
    job = partial(train, steps=12, autocast=torch.float16, settings={"fused": fused})
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**23)
    losses, _ = job(tmp_path, scaler=scaler)
    run = nbpkg.load(tmp_path)
    assert run.ok and run.table.loss.tolist() == pytest.approx(losses), run
    assert run.table.skipped.any() and 2.0 ** (23 - run.table.skipped.sum()) == scaler.get_scale()
    assert losses == job(None, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**23))[0]
    assert run.table.grad_norm[~run.table.skipped].between(0.1, 10).all()


class Idle(optim.AdamW):
    def step(self, closure=None):
        pass


class WithoutBiasCorrection(optim.AdamW):
    def step(self, closure=None):
        for state in self.state.values():
            state["step"] += 10_000
        super().step()
        for state in self.state.values():
            state["step"] %= 10_000


def add_lora(model, detach=False):
    model.head.lora = nn.Linear(32, 48)
    model.head.register_forward_hook(
        lambda head, x, y: y + (head.lora(*x).detach() if detach else head.lora(*x))
    )


UPDATES = {
    "an optimizer that does nothing": ({"optimizer": Idle}, "wrong_update", 0),
    "no bias correction": ({"optimizer": WithoutBiasCorrection}, "wrong_update", 1),
    "LoRA added after the optimizer": (
        {"each_step": at(0, lambda model, _: add_lora(model))},
        "never_updated",
        0,
    ),
    "a detached LoRA": ({"prepare": partial(add_lora, detach=True)}, "never_updated", 0),
    "a learning rate of 0": ({"schedule": lambda _: 0}, "never_updated", 0),
    "an optimizer with no formula": ({"optimizer": optim.RMSprop}, "update_not_checked", None),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_fault_in_the_updates(name, tmp_path):
    options, code, step = UPDATES[name]
    train(tmp_path, 6, **options)
    run = nbpkg.load(tmp_path)
    assert code in codes(run) and run.faults.step[run.faults.code == code].tolist() == [step] * (
        step is not None
    ), run


def test_an_unused_module_is_only_a_warning_and_evaluation_is_left_out(tmp_path):
    def evaluate(_, model, batch):
        model(batch[0] * 0)
        with torch.no_grad():
            model(batch[0] * 0)

    job = partial(train, steps=5, prepare=lambda model: model.add_module("pooler", nn.Linear(2, 2)))
    job(tmp_path / "a", each_step=evaluate)
    job(tmp_path / "b")
    run = nbpkg.load(tmp_path / "a")
    assert run.ok and where(run) == [["unchanged", 0, "update", "pooler.weight"]]
    assert nbpkg.compare_runs(run, tmp_path / "b").ok


def test_a_nested_batch_is_kept_even_if_its_buffer_is_reused(tmp_path):
    class Net(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["views"][0]).sum()

    model, buffer = Net(2, 2), torch.ones(2)
    with nbpkg.watch(tmp_path):
        for value in (torch.nan, 1):
            model({"views": [buffer.fill_(value)]}).backward()
        optim.SGD(model.parameters()).step()
    run = nbpkg.load(tmp_path)
    assert where(run) == [["nonfinite", 0, "batch", "batch.views.0"]]
    assert [call["batch.views.0"].isnan().all().item() for call in run.nan_batch()] == [True, False]


def test_a_scaler_that_skips_every_step_is_a_fault(tmp_path):
    def poison(step, _, batch):
        batch[0].mul_(torch.nan if step >= 3 else 1)

    train(tmp_path, 8, Vision, scaler=torch.amp.GradScaler("cpu"), each_step=poison)
    assert "all_skipped" in codes(nbpkg.load(tmp_path), "fail")


def test_a_second_optimizer_on_the_same_backward_is_checked_and_a_teacher_is_no_fault(tmp_path):
    student, teacher = nn.Linear(2, 2), nn.Linear(2, 1).eval()
    optimizers = [optim.AdamW([student.weight]), Idle([student.bias])]
    with nbpkg.watch(tmp_path):
        for _ in range(4):
            teacher(student(torch.ones(2))).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    run = nbpkg.load(tmp_path)
    assert len(run.table) == 8 and ["wrong_update", 1, "update", "bias"] in where(run)
    assert not run.faults.name.str.startswith("Linear.").any()


def test_large_outputs_are_recorded_by_layer_and_a_deep_models_layers_all_are(tmp_path, monkeypatch):
    monkeypatch.setattr("nbpkg.monitoring.calls._MAX_ELEMENTS", 20_000)
    monkeypatch.setattr("nbpkg.monitoring.models.MAX_MODULES", 3)
    train(tmp_path / "deep", 2, each_step=at(0, poison_the_output))
    monkeypatch.setattr("nbpkg.monitoring.models.MAX_MODULES", 100)
    train(tmp_path / "large", 3, each_step=at(1, poison_the_output))
    assert where(nbpkg.load(tmp_path / "deep")) == [["nonfinite", 0, "forward", "layers.1"]]
    assert where(nbpkg.load(tmp_path / "large")) == [["nonfinite", 1, "forward", "layers.1"]]


def test_the_sample_of_format_1_opens():
    run = nbpkg.load(Path(__file__).with_name("samples") / "run-1")
    assert run.table.step.tolist() == [0, 1, 2, 3] and where(run) == [["nonfinite", 3, "batch", "input"]]
    assert run.nan_batch()[0]["input"].isnan().sum() == 1 and run.results[1]["audit"].ok


def test_a_full_disk_stops_the_watching_and_not_the_job(tmp_path, monkeypatch, capsys):
    def fill(*_):
        def full(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(Path, "open", full)

    losses, _ = train(tmp_path, 8, each_step=at(5, fill))
    monkeypatch.undo()
    assert losses == train(None, 8)[0] and "stopped watching at step 5" in capsys.readouterr().err
    run = nbpkg.load(tmp_path)
    assert len(run.table) == 5 and codes(run) == {"unfinished"}


def test_a_record_opens_wherever_it_is_cut_and_damage_is_found(tmp_path):
    train(tmp_path, 3, Vision)
    content, lengths = (file := tmp_path / "rank0.steps").read_bytes(), []
    for size in range(0, len(content), 997):
        file.write_bytes(content[:size])
        run = nbpkg.load(tmp_path)
        lengths.append(len(run.table))
        assert not run.ok
    assert lengths == sorted(lengths) and set(lengths) == {0, 1, 2, 3}
    file.write_bytes(content[:500] + b"?" + content[501:])
    with pytest.raises(nbpkg.Error, match="damaged"):
        nbpkg.load(tmp_path)


def test_an_earlier_run_is_kept_and_the_hooks_are_removed(tmp_path):
    train(None, 1, Vision)  # an optimizer's first step imports code that adds warning filters
    backward, filters = torch.autograd.backward, list(warnings.filters)
    for steps in (3, 4):
        train(tmp_path, steps, Vision)
    train(None, 1, Vision)
    assert [len(nbpkg.load(each).table) for each in (tmp_path / "previous/1", tmp_path)] == [3, 4]
    assert torch.autograd.backward is backward and not nn.modules.module._global_forward_hooks
    assert not [each for each in warnings.filters if each not in filters and "torch.compile" in str(each)]


def test_checks_run_on_the_trainers_call_and_change_nothing(tmp_path):
    checks = ["profile", "sweep_model", "precision", "record", "audit"]
    job = partial(train, steps=4, autocast=torch.bfloat16, micro_batches=2, model_options={"dropout": 0.1})
    assert job(tmp_path, at=[1], checks=checks)[0] == job(None)[0]
    run = nbpkg.load(tmp_path)
    results = run.results[1]
    assert run.ok and sorted(results) == sorted(checks) and results["record"].exists(), run
    assert results["precision"].meta["autocast"] == "bfloat16"
    tokens, layer = 4 * 12, 4 * 32 * 32 + 2 * 32 * 64 + 2 * 12 * 32
    assert results["profile"].table.forward_flops.sum() == 2 * tokens * (2 * layer + 32 * 48)


def test_a_check_that_is_never_reached_is_not_a_pass(tmp_path):
    train(tmp_path, 4, at=9, checks="audit")
    assert codes(nbpkg.load(tmp_path)) == {"check_not_run"}


@pytest.mark.parametrize(
    "options", [{"at": [1]}, {"at": [-1], "checks": ["audit"]}, {"at": [1], "checks": ["prof"]}]
)
def test_bad_arguments_are_refused_before_anything_is_written(options, tmp_path):
    with pytest.raises(nbpkg.Error), nbpkg.watch(tmp_path / "run", **options):
        pass
    assert not (tmp_path / "run").exists()
