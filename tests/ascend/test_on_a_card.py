"""These run on a real NPU or GPU, and on the simulator."""

import gc

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import nbpkg
from nbpkg.runtime import tf32
from tests.ascend.models import HEALTHY, healthy
from tests.kernels.ops.test_operators import SMALL_GRIDS
from tests.optimizer.models import config
from tests.small_net import TOKENS, Net

pytestmark = pytest.mark.card
BOTH = {"direction": ["forward", "backward"]}


def test_a_profile_counts_as_on_the_cpu(card):
    model = Net((16, 16))
    there, here = (nbpkg.profile(model, TOKENS, device=device, repeats=3) for device in (card, "cpu"))
    assert there.meta["device"] == str(card) and there.table[["block", "params", "flops"]].equals(
        here.table[["block", "params", "flops"]]
    )
    assert there.totals.peak_bytes[0] > there.table.activation_bytes.sum() > 0
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}
    assert set(there.operators("layers").table.direction) == {"forward", "backward"}


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
def test_the_training_peak_is_the_allocators(card, autocast):
    allocator = torch.get_device_module(card.type)
    model, tokens = Net((4096, 4096)).to(card), TOKENS["tokens"].to(card)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        gc.collect()
        allocator.reset_peak_memory_stats(card)
        with torch.autocast(card.type, torch.bfloat16, enabled=bool(autocast)):
            loss = model(tokens).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    real = allocator.max_memory_allocated(card)
    before = [each.detach().cpu().clone() for each in model.parameters()]
    result = nbpkg.profile(model, tokens, device=card, optimizer=optimizer, autocast=autocast, repeats=1)
    assert result.totals.training_peak_bytes[0] == pytest.approx(real, rel=0.02)
    assert all(torch.equal(now.cpu(), then) for now, then in zip(model.parameters(), before, strict=True))


def test_an_optimizer_follows_its_model_to_the_card(card):
    model = Net((16, 16))
    optimizer = torch.optim.AdamW(model.parameters())
    model(**TOKENS).mean().backward()
    optimizer.step()
    held = nbpkg.profile(model, TOKENS, device=card, optimizer=optimizer, repeats=1).peak_tensors()
    trained = sum(each.nbytes for each in optimizer.state)
    assert held[held["name"].str.contains("exp_avg")]["bytes"].sum() == 2 * trained
    assert all(state["exp_avg"].is_cpu for state in optimizer.state.values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["megatron-gpt", "gpt2"])
def test_real_models_with_dropout(card, name, dtype):
    pytest.importorskip("transformers" if name == "gpt2" else "megatron.core")
    model, inputs = nbpkg.example(name, seq_length=16)
    assert (
        nbpkg.profile(model, inputs, device=card, dtype=dtype, repeats=1).table.status.tolist() == ["ok"] * 4
    )


@pytest.mark.parametrize("options", [{}, {"autocast": "bfloat16"}], ids=str)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_is_clean(card, name, options):
    model, inputs = healthy(name)
    result = nbpkg.sweep_model(model, inputs, device=card, progress=False, **options)
    result.assert_ok()
    nbpkg.precision(model, inputs, device=card, **options).assert_ok()


def convolving():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(32, 32, 3, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(3, 2),
        nn.Linear(6, 64),
    ]
    return nn.Sequential(*layers), torch.randn(4, 32, 16, 16)


class WrongOnTheCard(TorchDispatchMode):
    """Makes every backward operator with this in its name 5% too large, whatever the device calls it."""

    def __init__(self, word):
        super().__init__()
        self.word = word

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if self.word in str(func) and "backward" in str(func) and not tree_leaves(args)[0].is_cpu:
            return tree_map_only(torch.Tensor, lambda each: each * 1.05, result)
        return result


@pytest.mark.parametrize(("word", "module"), [("convolution", "0"), ("batch_norm", "1"), ("max_pool", "3")])
def test_a_wrong_backward_is_found(card, word, module):
    with WrongOnTheCard(word):
        assert nbpkg.sweep_model(*convolving(), device=card, progress=False).failures.module.tolist() == [
            module
        ]
        assert nbpkg.precision(*convolving(), device=card).first_failure.module == module


def test_the_lines_that_we_give_switch_tf32_and_hf32_off(card, request):
    before = tf32.allowed_formats(card)
    request.addfinalizer(lambda: tf32.allow_formats(card, before))
    tf32.allow_formats(
        card, dict.fromkeys(["matmul", "convolution"], "hf32" if card.type == "npu" else "tf32")
    )
    result = nbpkg.sweep_model(*convolving(), device=card, progress=False)
    assert result.ok, result.failures.to_string()
    for setting in result.meta["reduced_precision"]:
        exec(setting["switch_off"])
    result = nbpkg.sweep_model(*convolving(), device=card, progress=False)
    assert result.ok and not result.meta["reduced_precision"], result.failures.to_string()


def test_recordings_compare_with_the_cpu_in_both_directions(card, tmp_path):
    for there, here in [("cpu", card), (card, "cpu")]:
        path = nbpkg.record(*convolving(), tmp_path / "step.safetensors", device=there)
        assert nbpkg.precision(*convolving(), reference=path, device=here).ok


def test_precision_finds_a_fault_of_the_device_alone(card):
    model = Net()
    assert nbpkg.precision(model, TOKENS, device=card).ok
    model.layers[1].up.register_forward_hook(lambda _, __, x: x if x.is_cpu else x * 1.001)
    assert nbpkg.precision(model, TOKENS, device=card).first_failure.module == "layers.1.up"


@pytest.mark.parametrize("kernel", ["group_points", "three_interpolate", "scatter_max"])
def test_the_portable_kernels(card, kernel):
    grid = {"C": [3, 16], "layout": ["contiguous", "strided"], **BOTH}
    nbpkg.sweep(kernel, implementation="torch", grid=grid, device=card).assert_ok()


@pytest.mark.parametrize("operator", SMALL_GRIDS)
def test_the_portable_operators(card, operator):
    grid = SMALL_GRIDS[operator][0] | BOTH | {"dtype": ["float32", "float16", "bfloat16"]}
    nbpkg.sweep(operator, implementation="torch", grid=grid, device=card).assert_ok()


@pytest.mark.parametrize("operator", ["rms_norm", "swiglu", "rotary", "attention"])
def test_the_default_backends(card, operator):
    """On an NPU these are torch_npu's fused operators."""
    nbpkg.sweep(operator, grid=BOTH | {"dtype": "bfloat16"}, device=card).assert_ok()


def test_the_devices_own_kernel(card):
    pytest.importorskip("mx_driving" if card.type == "npu" else "triton")
    grid = {
        "C": [3, 16, 1025],
        "dtype": ["fp32", "fp16", "bf16"],
        "grad_layout": ["contiguous", "expanded"],
        **BOTH,
    }
    nbpkg.sweep("group_points", grid=grid, device=card).assert_ok()


def test_the_optimizer_trains(card):
    model, tokens = Net().to(card), TOKENS["tokens"].to(card)
    settings = config(learning_rate=0.01, min_lr=0, warmup_epochs=0)
    optimizer = nbpkg.create_optimizer(model, settings)
    scheduler, losses = nbpkg.create_lr_scheduler(optimizer, settings, 1), []
    for _ in range(5):
        losses.append(model(tokens).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    audit = nbpkg.audit(model, optimizer, scheduler)
    assert losses[-1] < losses[0] and audit.ok and audit.meta["device"] == str(card)
