"""torch's wrappers on two ranks, in a user's own job."""

import time
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import nbpkg
from nbpkg.profiling import measure
from nbpkg.runtime import ranks
from tests.step.training import (
    Block,
    assert_peak_on_all_ranks,
    assert_unharmed,
    classifier,
    classifying,
    two_rank_test,
)


def ddp(sizes=None, **options):
    model, x, y = classifier(**sizes or {})
    return classifying(DistributedDataParallel(model, **options), x, y)


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, x, y = classifier()
    model = DistributedDataParallel(model)
    return classifying(model, x, y, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-2))


def layer_normed(width):
    block = Block(width)
    block.norm = nn.LayerNorm(width)
    return block


def fsdp(param_dtype=None, sizes=None, **options):
    model, x, y = classifier(block=layer_normed, **sizes or {})
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(param_dtype, torch.float32)
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return classifying(model, x, y, **options)


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return classifying(model, torch.randn(8, 6), torch.randint(3, (8,)))


def tensor_parallel_backward_can_wait_for_a_profile():
    losses = []
    for profiling in (False, True):
        torch.manual_seed(0)
        training = tensor_parallel()
        pause = partial(profile_of, training, optimizer=training.optimizer, repeats=1) if profiling else dict
        losses.append([training.step(lambda _, pause=pause: pause()) for _ in range(2)])
    assert losses[0] == losses[1]


def profile_of(training, **options):
    return nbpkg.profile(training.model, training.inputs, **training.options | options)


def the_verdict_says_what_ddp_did_not_do():
    assert "gradient reduction was not run" in repr(profile_of(ddp(), repeats=1))


def ranks_of_unequal_speed_take_the_same_steps():
    measure._BUDGET_S = 0.3  # this process ends with these checks
    for training, times in [(ddp(), 5), (fsdp(), 1)]:
        pause = 0.01 * distributed.get_rank()
        training.model.register_forward_pre_hook(lambda *_, pause=pause: time.sleep(pause))
        for _ in range(times):
            assert_same_on_both(int(profile_of(training).totals.repeats[0]))


def a_loss_with_collectives_of_its_own_is_never_left_waiting():
    model, x, _ = classifier()

    def loss(output):
        time.sleep(0.05 * distributed.get_rank())
        distributed.all_reduce(count := torch.ones(()))
        return output.sum() / count

    assert_same_on_both(int(nbpkg.profile(model, x, loss=loss).totals.repeats[0]))


def assert_same_on_both(value):
    values = [None, None]
    distributed.all_gather_object(values, value)
    assert values[0] == values[1]


def what_fails_on_one_rank_fails_on_both():
    training = fsdp()
    x, y = training.inputs
    with pytest.raises(nbpkg.Error, match="loss is nan"):
        nbpkg.profile(
            training.model, (x * (torch.nan if distributed.get_rank() else 1), y), **training.options
        )

    def batch(size):
        torch.empty(2**50 if (size, distributed.get_rank()) == (4, 1) else 0)
        return x[:size], y[:size]

    profile = nbpkg.profile(training.model, batch, grid={"size": [2, 4, 8]}, repeats=1, **training.options)
    assert profile.totals.status.tolist() == ["ok", "out of memory", "ok"]
    assert training.step(lambda _: None) > 0


def one_rank_alone_is_told_what_to_pass():
    training = ddp()
    if distributed.get_rank() == 0:
        with (
            pytest.MonkeyPatch.context() as patch,
            pytest.raises(nbpkg.Error, match=r"every rank.*model\.module"),
        ):
            patch.setattr(ranks, "JOIN_TIMEOUT_S", 0.2)
            profile_of(training)
        assert len(nbpkg.profile(training.model.module, training.inputs, **training.options).table) == 3
    distributed.barrier()
    assert profile_of(training, repeats=1).meta["ranks"] == 2


def what_fsdp_cannot_do_is_refused_and_harms_nothing():
    losses = []
    for profiling in (False, True):
        torch.manual_seed(0)
        training = fsdp()
        if profiling:
            with pytest.raises(nbpkg.Error, match="shards cannot be cast"):
                profile_of(training, dtype="bfloat16")
            training.model.set_requires_gradient_sync(False)
            with pytest.raises(nbpkg.Error, match="between two steps"):
                profile_of(training)
            training.model.set_requires_gradient_sync(True)
            nbpkg.profile(training.model[1], torch.ones(4, 16), repeats=1)  # which must not become the root
        losses.append([training.step(lambda _: None) for _ in range(3)])
    assert losses[0] == losses[1]


def the_training_peak_is_the_allocators():
    sizes = {"width": 256, "batch": 128}
    for build in [
        partial(ddp, sizes),
        partial(ddp, sizes, gradient_as_bucket_view=True),
        partial(fsdp, None, sizes),
    ]:
        assert_peak_on_all_ranks(build)


UNHARMED = {
    "DDP": ddp,
    "DDP, static graph": partial(ddp, static_graph=True, gradient_as_bucket_view=True),
    "DDP, unused parameters": partial(ddp, find_unused_parameters=True),
    "ZeRO": zero,
    "FSDP2": fsdp,
    "FSDP2 in bfloat16": partial(fsdp, torch.bfloat16, dtype="bfloat16"),
}
CHECKS = {f"{name} is unharmed": partial(assert_unharmed, build) for name, build in UNHARMED.items()} | {
    check.__name__: check
    for check in [
        the_verdict_says_what_ddp_did_not_do,
        ranks_of_unequal_speed_take_the_same_steps,
        a_loss_with_collectives_of_its_own_is_never_left_waiting,
        what_fails_on_one_rank_fails_on_both,
        one_rank_alone_is_told_what_to_pass,
        what_fsdp_cannot_do_is_refused_and_harms_nothing,
        tensor_parallel_backward_can_wait_for_a_profile,
        the_training_peak_is_the_allocators,
    ]
}

# CI still runs this on torch 2.7.
test_on_both_ranks = pytest.mark.outside_ci(pytest.mark.old_torch(two_rank_test("torch's wrappers", CHECKS)))
