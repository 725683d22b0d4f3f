"""The NPU operators that MindSpeed calls, written in torch for a CPU."""

import itertools
from functools import wraps
from types import ModuleType

import torch
from torch.nn import functional

from nbpkg.runtime.private import without_modes


def npu_rms_norm(x, gamma, epsilon=1e-6):
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


def npu_swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return functional.silu(gate) * up


def npu_rotary_position_embedding(x, cos, sin, mode=0):
    assert mode == 0, "interleaved pairs have no shim"
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def npu_fusion_attention(
    query, key, value, head_num, input_layout, *, scale, keep_prob=1.0, actual_seq_qlen=None, pse=None, **_
):
    """Causal attention. In the TND layout, each packed sequence attends only to itself."""
    assert pse is None, "ALiBi has no shim"

    def attend(*heads_first):
        return functional.scaled_dot_product_attention(
            *heads_first, dropout_p=1 - keep_prob, is_causal=True, scale=scale, enable_gqa=True
        )

    if input_layout == "TND":
        assert actual_seq_qlen[-1] == len(query), "the sequence lengths are those of another batch"
        lengths = [end - start for start, end in itertools.pairwise([0, *actual_seq_qlen])]
        pieces = [each.transpose(0, 1)[None].split(lengths, 2) for each in (query, key, value)]
        output = torch.cat([attend(*each) for each in zip(*pieces, strict=True)], 2)[0].transpose(0, 1)
    elif input_layout == "SBH":
        groups = key.shape[-1] * head_num // query.shape[-1]
        heads = [(query, head_num), (key, groups), (value, groups)]
        output = attend(*(each.unflatten(-1, (count, -1)).permute(1, 2, 0, 3) for each, count in heads))
        output = output.permute(2, 0, 1, 3).flatten(2)
    else:
        assert input_layout == "BNSD", f"{input_layout} has no shim"
        output = attend(query, key, value)
    return output.contiguous(), None, None


def _unseen(function):
    """Hides a function's operators from dispatch modes, as a C++ extension's kernels are hidden."""

    @wraps(function)
    def hidden(*args):
        with without_modes():
            return function(*args)

    return hidden


@_unseen
def npu_matmul_add_fp32(grad_output, inputs, main_grad):
    main_grad.addmm_(grad_output.t().float(), inputs.float())


def _groups(tensor, ends):
    return tensor.tensor_split([int(end) for end in ends[:-1]])


@_unseen
def npu_gmm(x, weight, bias, ends, group_type, group_list_type):
    assert not bias and group_type == group_list_type == 0
    return [torch.cat([rows @ each for rows, each in zip(_groups(x[0], ends), weight[0], strict=True)])]


@_unseen
def npu_gmm_backward_fusion(gradient, weight, ends, group_list_type):
    return npu_gmm(gradient, [weight[0].mT], [], ends, 0, group_list_type), [], []


def _weight_gradient(x, gradient, ends):
    return torch.stack([a.t() @ b for a, b in zip(_groups(x, ends), _groups(gradient, ends), strict=True)])


@_unseen
def npu_gmm_backward(gradient, x, weight, ends, group_list_type):
    of_x, _, _ = npu_gmm_backward_fusion(gradient, weight, ends, group_list_type)
    return of_x, [_weight_gradient(x[0], gradient[0], ends)], []


@_unseen
def npu_groupmatmul_add_fp32(x, gradient, ends, main_grad):
    main_grad.add_(_weight_gradient(x.float(), gradient.float(), ends).view_as(main_grad))


def reuse_data_ptr(tensor, source, offset):
    """Frees a tensor's memory, and points its storage into that of `source`, which alone goes on owning it."""
    storage, start = tensor.untyped_storage(), offset * tensor.element_size()
    assert start >= 0 and start + tensor.nbytes <= source.nbytes
    address = source.untyped_storage().data_ptr() + start
    storage._swap_data_ptr_(
        torch._C._construct_storage_from_data_pointer(address, tensor.device, storage.nbytes())
    )


TORCH_NPU = [npu_rms_norm, npu_swiglu, npu_fusion_attention]
EXTENSIONS = {
    "algorithm": [reuse_data_ptr],
    "grouped_matmul": [npu_gmm, npu_gmm_backward, npu_gmm_backward_fusion],
    "npu_groupmatmul_add_fp32": [npu_groupmatmul_add_fp32],
    "npu_matmul_add_fp32": [npu_matmul_add_fp32],
    "npu_rotary_position_embedding": [npu_rotary_position_embedding],
}


def load_extension(name, **_):
    """Replaces `torch.utils.cpp_extension.load`, so that nothing is compiled."""
    module = ModuleType(name)
    vars(module).update({each.__name__: each for each in EXTENSIONS.get(name, [])})
    return module
