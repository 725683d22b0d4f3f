"""Each planted fault is named at the step where it begins, and runs that differ only in rounding raise no alarm."""

from functools import partial

import pytest
import torch

import nbpkg
from tests.monitoring.jobs import Experts, Language, Recurrent, Vision, at, codes, train

pytestmark = pytest.mark.slow


def short_window(model):
    model.layers[1].attention.window = 16  # wider than all but the long batch


def halve_the_embeddings_gradient(model, _):
    model.embedding.weight.register_hook(lambda gradient: gradient / 2)


class HiddenEps(torch.optim.AdamW):
    """Reports the usual eps, and uses another."""

    def step(self, closure=None):
        self.param_groups[0]["eps"] = 1e-3
        super().step()
        self.param_groups[0]["eps"] = 1e-8


class Forgetful(torch.optim.AdamW):
    def zero_grad(self):
        super().zero_grad()
        if any(state["step"] == 7 for state in self.state.values()):
            self.state.clear()


def without_decay_for_the_last(parameters, **settings):
    *others, last = parameters
    return torch.optim.AdamW([{"params": others}, {"params": [last], "weight_decay": 0.0}], **settings)


def double_the_heads_gradient(model, _):
    model.head.weight.grad *= 2


def wrong_gelu_backward(model, _):
    model.layers[1].mlp[2].forward = lambda x: 2 * (y := torch.nn.functional.gelu(x)) - y.detach()


def other_momentum(model):
    model[5].momentum = 0.01


def decay_by_hand(model, _):
    model.head.weight.data.mul_(0.999)


def inflate_the_variance(step, model, _):
    model[5].running_var.mul_(1.02)


def scale_the_logits(model, _):
    linear = model.head.forward
    model.head.forward = lambda x: 1.03 * linear(x)


# The options of run b, and the step, stage and name of the first difference.
FAULTS = {
    "eps": ({"settings": {"eps": 1e-6}}, 0, "settings", "the eps"),
    "hidden eps": ({"optimizer": HiddenEps}, 0, "update", None),
    "weight decay": ({"settings": {"weight_decay": 0.1}}, 0, "settings", "the weight decay"),
    "no weight decay for one parameter": ({"optimizer": without_decay_for_the_last}, 0, "settings", "head."),
    "Adam for AdamW": ({"optimizer": torch.optim.Adam}, 0, "settings", "the optimizer"),
    "clipping": ({"clip": 0.5}, 0, "update", "the gradients"),
    "schedule": (
        {"schedule": lambda step: min(1, (step + 1) / 5) * (1 if step < 12 else 0.99)},
        12,
        "update",
        "the learning rate",
    ),
    "data order": ({"data": lambda step: {9: 10, 10: 9}.get(step, step)}, 9, "batch", "tokens"),
    "a rare long batch": ({"prepare": short_window}, 23, "forward", "layers.1.attention"),
    "logits 3% too large": ({"each_step": at(3, scale_the_logits)}, 3, "forward", "head"),
    "loss divided twice": ({"micro_batches": 2, "loss_divisor": 4}, 0, "forward", "the loss"),
    "an embedding's gradient": (
        {"each_step": at(17, halve_the_embeddings_gradient)},
        17,
        "backward",
        "embedding.weight",
    ),
    "a gradient changed after backward": (
        {"after_backward": at(8, double_the_heads_gradient)},
        8,
        "backward",
        "head.weight",
    ),
    "a wrong backward": ({"each_step": at(4, wrong_gelu_backward)}, 4, "backward", "layers.1.mlp.2"),
    "optimizer state lost": ({"optimizer": Forgetful}, 7, "update", None),
    "frozen midway": (
        {"each_step": at(5, lambda model, _: model.head.requires_grad_(False))},
        5,
        "backward",
        "head",
    ),
    "initial weights": ({"seed": 1}, 0, "weights", "embedding.weight"),
    "decay by hand": ({"each_step": at(6, decay_by_hand)}, 6, "weights", "head.weight"),
    "running statistics": ({"kind": Vision, "prepare": other_momentum}, 0, "buffers", "5.running_mean"),
    "a growing variance": (
        {"kind": Vision, "each_step": inflate_the_variance},
        0,
        "buffers",
        "5.running_var",
    ),
}
ROUNDINGS = {"the same rounding": {}, "bfloat16": {"autocast": torch.bfloat16}}
HEALTHY = {
    "fused attention and shuffled rows": {"model_options": {"fused": True}, "shuffle_rows": True},
    "accumulation": {"micro_batches": 4},
    "autocast": {"autocast": torch.bfloat16},
    "vision, shuffled rows": {"kind": Vision, "shuffle_rows": True},
    "vision, autocast": {"kind": Vision, "autocast": torch.bfloat16},
}


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    folders = {}

    def folder(kind=Language, steps=25):
        if (kind, steps) not in folders:
            folders[kind, steps] = tmp_path_factory.mktemp("baseline")
            train(folders[kind, steps], steps, kind)
        return folders[kind, steps]

    return folder


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_where_it_begins(fault, rounding, baseline, tmp_path):
    options, step, stage, name = FAULTS[fault]
    train(tmp_path, step + 2, **options, **ROUNDINGS[rounding])
    result = nbpkg.compare_runs(baseline(options.get("kind", Language)), tmp_path)
    first = result.first_difference
    assert first is not None and (first.step, first.stage) == (step, stage), result
    assert first.name.startswith(name or "") and codes(result) == {"runs_differ"}


@pytest.mark.parametrize("pair", HEALTHY)
def test_rounding_raises_no_alarm_in_200_steps(pair, baseline, tmp_path):
    train(tmp_path, 200, **HEALTHY[pair])
    result = nbpkg.compare_runs(baseline(HEALTHY[pair].get("kind", Language), 200), tmp_path)
    assert result.first_difference is None and codes(result) <= {"drift"}, result
    assert (result.table.loss_a != result.table.loss_b).any()


@pytest.mark.parametrize("rounding", [{"autocast": torch.bfloat16}, {"dtype": torch.bfloat16}])
def test_gelu_for_silu_is_found_where_their_inputs_are_as_small_as_a_new_llamas(rounding, tmp_path):
    def prepare(activation, model):
        model.layers[1].mlp[1].weight.data.mul_(0.15)
        model.layers[1].mlp[1].bias.data.zero_()
        model.layers[1].mlp[2] = activation

    train(tmp_path / "a", 2, prepare=partial(prepare, torch.nn.SiLU()))
    train(tmp_path / "b", 2, prepare=partial(prepare, torch.nn.GELU()), **rounding)
    first = nbpkg.compare_runs(tmp_path / "a", tmp_path / "b").first_difference
    assert (first.step, first.name) == (0, "layers.1.mlp.2")


def test_a_variance_that_begins_to_grow_within_the_drift_is_found_later(baseline, tmp_path):
    def inflate(step, *rest):
        return step >= 12 and inflate_the_variance(step, *rest)

    train(tmp_path, 20, Vision, dtype=torch.bfloat16, each_step=inflate)
    first = nbpkg.compare_runs(baseline(Vision), tmp_path).first_difference
    assert first.step >= 12 and first.name == "5.running_var"


def test_a_jump_that_rounding_might_explain_is_inconclusive(baseline, tmp_path):
    def add_noise(model):
        linear, generator = model.head.forward, torch.Generator().manual_seed(0)
        model.head.forward = lambda x: linear(x + 0.025 * torch.randn(x.shape, generator=generator))

    train(tmp_path, 2, autocast=torch.bfloat16, prepare=add_noise)
    result = nbpkg.compare_runs(baseline(), tmp_path)
    assert codes(result) == {"possible_difference"} and "At step 0, head" in str(result.verdict)


@pytest.mark.parametrize("seed", [0, 7])
def test_chaotic_training_raises_no_alarm(seed, tmp_path):
    chaotic = partial(
        train,
        steps=55,
        kind=Recurrent,
        optimizer=torch.optim.SGD,
        settings={"lr": 3, "momentum": 0.95},
        seed=seed,
    )
    chaotic(tmp_path / "a")
    chaotic(tmp_path / "b", micro_batches=2)
    result = nbpkg.compare_runs(tmp_path / "a", tmp_path / "b")
    assert result.first_difference is None and result.layers.error.max() > 0.1, result


def test_rounding_that_grows_with_depth_raises_no_alarm_in_the_loss_or_the_buffers(tmp_path):
    def deepen(model):
        for width in [4] + [16] * 29:
            model.extend([torch.nn.Linear(width, 16), torch.nn.BatchNorm1d(16), torch.nn.ReLU()])
        model[-2].weight.data.fill_(8)  # confident predictions, which the loss is sensitive to

    train(tmp_path / "a", 2, Vision, prepare=deepen)
    train(tmp_path / "b", 2, Vision, prepare=deepen, autocast=torch.bfloat16)
    result = nbpkg.compare_runs(tmp_path / "a", tmp_path / "b")
    assert result.first_difference is None and not result.ok, result


def test_a_router_that_chooses_otherwise_raises_no_alarm(baseline, tmp_path):
    train(tmp_path, 25, Experts, dtype=torch.bfloat16)
    result = nbpkg.compare_runs(baseline(Experts), tmp_path)
    assert result.first_difference is None, result


def test_dropout_is_compared_only_while_its_random_values_are_the_same(tmp_path):
    with_dropout = partial(train, steps=8, model_options={"dropout": 0.1})
    with_dropout(tmp_path / "a")
    with_dropout(tmp_path / "b")
    assert nbpkg.compare_runs(tmp_path / "a", tmp_path / "b").ok
    with_dropout(tmp_path / "c", each_step=at(5, lambda *_: torch.rand(1)))
    result = nbpkg.compare_runs(tmp_path / "a", tmp_path / "c")
    assert codes(result) == {"random_values_differ"} and "step 5" in result.verdict.findings[0].text


def test_settings_are_listed_and_the_result_is_saved_and_drawn(baseline, tmp_path):
    train(tmp_path / "b", 4, autocast=torch.bfloat16)
    result = nbpkg.compare_runs(nbpkg.load(baseline()), nbpkg.load(tmp_path / "b"))
    assert result.ok and result.settings.to_numpy().tolist() == [["autocast", "None", "bfloat16"]]
    assert nbpkg.load(result.save(tmp_path / "comparison.json")) == result
    labels = [each.get_text() for each in result.plot(view="layers").get_yticklabels()]
    assert labels == ["embedding", "layers.0", "layers.1", "head"]
    assert len(result.plot().lines) == 2 and result.explore()


def test_runs_without_steps_are_refused(baseline, tmp_path):
    train(tmp_path, 0)
    with pytest.raises(nbpkg.Error, match="no step in common"):
        nbpkg.compare_runs(baseline(), tmp_path)
    with pytest.raises(nbpkg.Error, match="not a watched run"):
        nbpkg.compare_runs(baseline(), tmp_path / "absent")
