"""An operator that torch_npu has a kernel for is no fallback, whatever the CPU makes of it."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import nbpkg
from nbpkg.model_check.sweep.npu_support import NATIVE, overload_named, read_support
from nbpkg.runtime import private
from tests.model_check.sweep.test_deviations import X, swept, wheel

BATCH, LABELS, ROW = X[:, None], torch.tensor([[3, 0, -1, 1]] * 4), torch.zeros(1, 4)
LSTM, GRU = list(nn.LSTM(4, 4).parameters()), list(nn.GRU(4, 4).parameters())
PACKED = rnn.pack_padded_sequence(BATCH, [4])
OF_A_MATRIX = "argsort contiguous fft_fftshift fft_ifftshift inverse isfinite log_sigmoid pdist slogdet where"
OF_TWO = "cdist isclose kl_div l1_loss matmul mish_backward silu_backward"
ARGUMENTS = {
    **dict.fromkeys(OF_A_MATRIX.split(), (X.T,)),
    **dict.fromkeys([*OF_TWO.split(), "max.out", "min.out"], (X, X)),
    **dict.fromkeys(["dropout", "dropout_"], (X.clone(), 0.5, True)),
    "__ior__.Scalar": (LABELS.clone(), 1),
    "__ior__.Tensor": (LABELS.clone(), LABELS),
    "_pad_packed_sequence": (PACKED.data, PACKED.batch_sizes, False, 0.0, 4),
    "_weight_norm": (X, ROW.T + 1),
    "adaptive_avg_pool2d": (X[None], [3, 3]),
    "affine_grid_generator_backward": (X.view(1, 2, 4, 2), [1, 1, 2, 4], False),
    "conv_tbc_backward": (BATCH, BATCH, X[None], X[0], 0),
    "fill_diagonal_": (X.clone(), 1),
    "flatten_dense_tensors": ([X, X],),
    "gru": (BATCH, ROW[None], GRU, True, 1, 0.0, True, False, False),
    "linalg_cholesky": (X @ X.T + torch.eye(4),),
    "lstm.data": (PACKED.data, PACKED.batch_sizes, [ROW[None]] * 2, LSTM, True, 1, 0.0, True, False),
    "lstm.input": (BATCH, [ROW[None]] * 2, LSTM, True, 1, 0.0, True, False, False),
    "lstm_cell": (X[:1], [ROW, ROW], *LSTM),
    "multilabel_margin_loss": (X, LABELS),
    "nanmean": (X,),
    "one_hot": (LABELS.abs(),),
    "repeat_interleave.self_Tensor": (X, torch.tensor([1, 2, 0, 1]), 0),
    "repeat_interleave.self_int": (X, 2),
    "scaled_dot_product_attention": (X[None, None],) * 3,
    "softmax": (X, 0),
    "stft": (X.flatten(), 4, None, None, torch.ones(4), False, None, True),
    "to.device": (X, torch.device("cpu"), torch.float16),
    "to.dtype": (X, torch.float16),
    "to.other": (X, X.half()),
}


def fallbacks(result):
    return set(result.table.operator[result.table.npu == "cpu fallback"])


@pytest.mark.parametrize("version", ["2.7.1", "2.13"])
def test_no_composite_with_a_kernel_is_called_a_fallback(version):
    listed = read_support(wheel(version)).listed
    operators = {
        name.removeprefix("aten::"): overload_named(name)
        for name, place in listed.items()
        if place == NATIVE and overload_named(name) and private.has_kernel(name, "CompositeImplicitAutograd")
    }
    by_number = {
        name: each for name, each in operators.items() if "name" not in name.lower().partition(".")[2]
    }
    assert len(by_number) > 40

    def call_each(x):
        for name, operator in by_number.items():
            options = (
                {"out": torch.empty(0)}
                if name.endswith(".out")
                else {"stable": True}
                if name.endswith(".stable")
                else {}
            )
            with torch.no_grad():
                operator(*ARGUMENTS.get(name) or ARGUMENTS[name.partition(".")[0]], **options)
        return x

    assert fallbacks(swept(call_each, version)) == set()


@pytest.mark.parametrize(
    ("version", "function", "expected"),
    [
        ("2.13", torch.inverse, []),
        ("2.13", torch.linalg.inv, ["linalg_inv_ex.default"]),
        ("2.13", lambda x: x.inverse() + torch.linalg.inv(x), ["linalg_inv_ex.default"]),
        ("2.13", lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(4)), []),
        ("2.7.1", lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(4)), ["linalg_cholesky_ex.default"]),
        ("2.7.1", lambda x: x.repeat_interleave(torch.tensor([1, 2, 0, 1]), 0), []),
        ("2.7.1", lambda x: x[torch.repeat_interleave(torch.tensor([1, 2]))], ["repeat_interleave.Tensor"]),
    ],
)
def test_the_same_part_is_a_fallback_when_it_is_called_directly(version, function, expected):
    assert fallbacks(swept(function, version)) == {f"aten.{name}" for name in expected}


def test_torchs_dispatcher_is_left_as_it_was():
    with pytest.raises(nbpkg.Error, match="ZeroDivisionError") as kept:
        swept(lambda x: x.inverse() * (1 / 0), "2.13")
    assert kept.traceback and not private.has_kernel("aten::inverse", "AutogradCPU")
