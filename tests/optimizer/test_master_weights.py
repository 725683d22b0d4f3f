import pytest
import torch
import transformers
from torch import nn

import nbpkg
from tests.optimizer.test_preview import levels
from tests.step.training import two_rank_test


def half_model(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 32, bias=False), nn.RMSNorm(32)).to(dtype)


def statuses(model, optimizer, *rest, **options):
    table = nbpkg.audit(model, optimizer, *rest, **options).table.set_index("parameter")
    return [table.status[name] for name, _ in model.named_parameters()]


@pytest.mark.parametrize("lr", [1e-6, 1e-5, 3e-4, 1e-2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_lost_updates_are_those_of_weights_that_do_not_move(dtype, lr):
    model = half_model(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr, eps=1e-3, weight_decay=0)
    found, before = statuses(model, optimizer), [p.clone() for p in model.parameters()]
    for _ in range(20):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().sign()
        optimizer.step()
    stuck = [(p == old).float().mean() > 0.5 for p, old in zip(model.parameters(), before, strict=True)]
    assert found == ["lost updates" if each else "ok" for each in stuck]
    if (dtype, lr) == (torch.bfloat16, 3e-4):
        assert found == ["ok", "lost updates"] and not nbpkg.audit(model, optimizer).ok


def test_the_schedules_peak_counts():
    model = half_model()
    optimizer = torch.optim.Adam(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 3e-4 * min(step / 5, 1))
    assert statuses(model, optimizer, scheduler, steps=9) == ["ok", "lost updates"]


class OtherAdam(torch.optim.Optimizer):
    def __init__(self, parameters, group, attributes):
        super().__init__(parameters, {"lr": 3e-4, **group})
        vars(self).update(attributes)

    def step(self):
        pass


@pytest.mark.parametrize(
    ("group", "attributes", "expected"),
    [
        ({"kahan_sum": None}, {}, "ok"),
        ({"use_kahan_summation": True}, {}, "ok"),
        ({}, {"bf16_stochastic_round": True}, "ok"),
        ({}, {"master_weights": True}, "ok"),
        ({}, {"master_weights": False, "master_weight_dtype": torch.float32}, "updates may be lost"),
        (
            {"use_kahan_summation": False, "compensation_buffer_dtype": torch.bfloat16},
            {},
            "updates may be lost",
        ),
        ({}, {}, "updates may be lost"),
    ],
)
def test_other_libraries_optimizers(group, attributes, expected):
    model = half_model()
    assert statuses(model, OtherAdam(model.parameters(), group, attributes)) == ["ok", expected]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adafactor, transformers.Adafactor])
def test_updates_of_an_unknown_size(kind):
    model = half_model()
    assert levels(nbpkg.audit(model, kind(model.parameters()))) == {"updates_may_be_lost": "inconclusive"}


@pytest.mark.parametrize(
    ("options", "is_right"),
    [({}, False), ({"eps": 1e-6}, False), ({"eps": 1e-3}, True), ({"fused": True}, True)],
)
def test_a_second_moment_that_float16_cannot_hold(options, is_right):
    model = half_model(torch.float16)
    optimizer, weight = torch.optim.Adam(model.parameters(), 1e-3, **options), model[0].weight
    ok, before = nbpkg.audit(model, optimizer).ok, weight.clone()
    weight.grad = torch.full_like(weight, 1e-3)
    optimizer.step()
    assert ok == ((weight - before).abs().max() < 2e-3) == is_right


def test_copies_made_by_hand():
    model = half_model()
    copies = [p.detach().float().requires_grad_() for p in model.parameters()]
    audit = nbpkg.audit(model, torch.optim.Adam(copies, 1e-6))
    assert levels(audit) == {"float32_copy": "warning"} and audit.table.lr.tolist() == [1e-6] * 2
    assert statuses(model, torch.optim.Adam(copies[:1])) == ["float32 copy", "left out"]
    assert not nbpkg.audit(model, torch.optim.Adam([each.detach() + 1 for each in copies])).ok


def test_a_main_param_counts_only_if_the_optimizer_holds_it():
    model = half_model()
    for parameter in model.parameters():
        parameter.main_param = parameter.detach().float()
    assert statuses(model, torch.optim.Adam([p.main_param for p in model.parameters()], 3e-4)) == ["ok"] * 2
    assert statuses(model, torch.optim.Adam(model[1].parameters(), 3e-4)) == ["left out", "lost updates"]


class Zero:
    """As DeepSpeed's wrapper does, it puts one flat float32 tensor in place of each group's parameters."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups
        self.bit16_groups = [group["params"] for group in self.param_groups]
        for group in self.param_groups:
            group["params"] = [
                nn.utils.parameters_to_vector(group["params"]).detach().float().requires_grad_()
            ]


def test_flat_copies():
    model = half_model()
    wrapper = Zero(
        torch.optim.Adam([{"params": model[1].parameters(), "lr": 1e-6}, {"params": model[0].weight}])
    )
    audit = nbpkg.audit(model, wrapper)
    assert audit.ok and audit.table.lr.tolist() == [1e-3, 1e-6]
    wrapper = Zero(torch.optim.Adam(model.parameters()))
    assert levels(nbpkg.audit(model, wrapper.optimizer)) == {"unmatched_copy": "inconclusive"}
    assert statuses(model, Zero(torch.optim.Adam(model[0].parameters()))) == ["ok", "left out"]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("bf16", [True, False])
def test_megatrons_optimizers(bf16, sharded):
    from tests.step.test_megatron import gpt

    nbpkg.example("megatron-gpt", num_layers=1, hidden_size=8)  # for its process group
    training = gpt(bf16, use_distributed_optimizer=sharded)
    model = training.model[0]
    audit = nbpkg.audit(model, training.optimizer)
    assert audit.ok and len(audit.table) == len(list(model.parameters()))
    for group in training.optimizer.param_groups:
        rows = audit.table[audit.table.settings.str.contains(f"wd_mult={group['wd_mult']}")]
        assert rows["size"].sum() == sum(tensor.numel() for tensor in group["params"])


def each_parameter_is_on_some_rank():
    from tests.step.test_megatron import gpt

    for bf16 in (True, False):
        training = gpt(bf16, use_distributed_optimizer=True)
        audit, held = nbpkg.audit(training.model[0], training.optimizer), [None, None]
        torch.distributed.all_gather_object(held, set(audit.table.dropna(subset="lr").parameter))
        assert audit.ok and held[0] != held[1] and held[0] | held[1] == set(audit.table.parameter)


test_on_two_ranks = two_rank_test("audit", {"sharded": each_parameter_is_on_some_rank})


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, "ok"), (torch.bfloat16, "lost updates")])
def test_fsdps_mixed_precision(dtype, expected):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    nbpkg.example("megatron-gpt", num_layers=1, hidden_size=8)  # for its process group
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = fully_shard(half_model(dtype), mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    optimizer = torch.optim.Adam(model.parameters(), 3e-4)
    model(torch.ones(256)).sum().backward()
    assert statuses(model, optimizer) == ["ok", expected]
