"""`scaled_dot_product_attention`, and the fused operators that it becomes (FlashAttention.cpp).

Unknown: how the kernel rounds inside (here all is float32, with no HF32), and what a row with every key masked gives
(here zeros). Packed sequences, `pse`, `prefix`, `sink` and banded masks are not simulated, and raise.
"""

from functools import partial
from types import SimpleNamespace

import torch

from tests.ascend.simulator.card import generator
from tests.ascend.simulator.registry import aten, by_name, composite, derivative, kernel, npu, unwritten
from tests.ascend.simulator.tensor import OnHost

_ALL = 2147483647
_LEFT_UP_CAUSAL, _RIGHT_DOWN_CAUSAL, _CAUSAL_MASK = 2, 3, (2048, 2048)
_INPUTS = "Tensor query, Tensor key, Tensor value"
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_BAND = f"float keep_prob=1., int pre_tockens={_ALL}, int next_tockens={_ALL}, int inner_precise=0"
_LISTS = "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None"
_LISTS_V3 = "SymInt[]? prefix=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None"
_MODES = 'int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None'
_FORWARD = f"{_INPUTS}, int head_num, str input_layout, {_MASKS}, float scale=1., {_BAND}"
_BACKWARD = (
    f"{_INPUTS}, Tensor dy, int head_num, str input_layout, *, {_MASKS}, Tensor? softmax_max=None, "
    f"Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None, float scale_value=1., {_BAND}"
)
_FOUR = "Tensor, Tensor, Tensor, Tensor"


@composite(aten.scaled_dot_product_attention.default)
def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """Fused, unless the mask is a float or the shapes do not fit (ScaledDotProductAttention.cpp)."""
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, query.dtype):
        raise RuntimeError("Expected attn_mask dtype to be bool or to match query dtype")
    fused = (
        (attn_mask is None or attn_mask.dtype == torch.bool)
        and query.ndim == key.ndim == value.ndim == 4
        and not (query.dtype == torch.float32 and any(x.shape[-1] % 4 for x in (query, key, value)))
        and query.shape[1] <= 2048
        and query.shape[3] <= 512
        and query.shape[1] % key.shape[1] == 0
    )
    if not fused:
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
        arguments = (query, key, value, attn_mask, dropout_p, is_causal)
        return aten._scaled_dot_product_attention_math(*arguments, scale=scale, enable_gqa=enable_gqa)[0]
    options = {"scale": query.shape[-1] ** -0.5 if scale is None else scale, "keep_prob": 1 - dropout_p}
    if is_causal:
        if attn_mask is not None:
            raise RuntimeError("The attn_mask should be none when is_causal is true")
        mask = torch.ones(_CAUSAL_MASK, dtype=torch.bool, device=query.device).triu(1)
        options |= {"atten_mask": mask, "next_tockens": 0, "sparse_mode": _LEFT_UP_CAUSAL}
    elif attn_mask is not None:
        batch, heads, *pairs = full = (*query.shape[:3], key.shape[2])
        if list(attn_mask.shape) not in [
            [*front, *pairs] for front in ([], [batch, heads], [batch, 1], [1, 1])
        ]:
            attn_mask = attn_mask.expand(full)
        options |= {"atten_mask": attn_mask.logical_not(), "inner_precise": 2 * (query.shape[2] > 1)}
    return npu.npu_fusion_attention_v3(query, key, value, query.shape[1], "BNSD", **options)[0]


def _heads_first(x, layout, heads):
    if layout.endswith("H"):
        x, layout = x.unflatten(2, (heads, -1)), layout.replace("H", "ND")
    return x.permute([layout.index(letter) for letter in "BNSD"]).float()


def _laid_out(x, call):
    x = x.permute(["BNSD".index(letter) for letter in call.input_layout.replace("H", "ND")])
    return (x.flatten(2) if call.input_layout.endswith("H") else x).to(call.query.dtype)


def _scores(call, scale, seed):
    """Returns query, key and value with every head, the masked scores, and what dropout multiplies by."""
    unusual = [call.pse, call.padding_mask, call.prefix, call.actual_seq_qlen, call.sink]
    banded = call.sparse_mode > 3 or (
        call.sparse_mode == 0 and min(call.pre_tockens, call.next_tockens) < _ALL
    )
    if banded or any(each is not None for each in unusual):
        raise NotImplementedError("This form of npu_fusion_attention is not simulated.")
    layout, heads = call.input_layout, call.head_num
    groups = (
        heads * call.key.shape[2] // call.query.shape[2]
    )  # read only where heads and width are one dimension
    query, key, value = (
        _heads_first(x, layout, count)
        for x, count in [(call.query, heads), (call.key, groups), (call.value, groups)]
    )
    key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    scores, mask = query @ key.mT * scale, call.atten_mask
    if mask is not None and call.sparse_mode in (_LEFT_UP_CAUSAL, _RIGHT_DOWN_CAUSAL):
        if mask.shape != _CAUSAL_MASK:
            raise RuntimeError("call aclnnFlashAttentionScore failed: a causal mask must be 2048 by 2048")
        queries, keys = scores.shape[-2:]
        shift = keys - queries if call.sparse_mode == _RIGHT_DOWN_CAUSAL else 0
        mask = torch.ones(queries, keys, dtype=torch.bool).triu(1 + shift)
    if mask is not None:
        scores = scores.masked_fill(mask.bool(), -torch.inf)
    kept = 1.0
    if call.keep_prob < 1:
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
        kept = (draws < call.keep_prob) / (call.keep_prob or 1)
    return query, key, value, scores, kept


def _forward(name, *args, **kwargs):
    """Also returns each row's maximum and sum in float32, 8 times over, an empty tensor, and dropout's seed."""
    call = SimpleNamespace(**by_name(getattr(npu, name).default, args, kwargs))
    drops = 0 < call.keep_prob < 1
    seed = torch.randint(2**31, (1,), generator=generator) if drops else unwritten((1,), torch.int64)
    *_, value, scores, kept = _scores(call, call.scale, seed)
    largest = scores.amax(-1, keepdim=True).clamp(min=torch.finfo().min)
    powers = (scores - largest).exp()
    total = powers.sum(-1, keepdim=True).clamp(min=1)
    output = _laid_out((powers / total * kept) @ value, call)
    outputs = (output, largest.repeat(1, 1, 1, 8), total.repeat(1, 1, 1, 8), output.new_empty(0))
    if name.endswith("v3"):
        return (
            *outputs,
            OnHost(seed),
            OnHost(torch.zeros_like(seed) if drops else unwritten((1,), torch.int64)),
        )
    return *outputs, int(seed) if drops else 0, 0, scores.numel()


def _backward(name, *args, **kwargs):
    """It relies on the forward's statistics and output, as flash attention does."""
    call = SimpleNamespace(**by_name(getattr(npu, name).default, args, kwargs))
    query, key, value, scores, kept = _scores(call, call.scale_value, call.seed)
    grad, output = (_heads_first(x, call.input_layout, call.head_num) for x in (call.dy, call.attention_in))
    weights = (scores - call.softmax_max[..., :1]).exp() / call.softmax_sum[..., :1]
    slopes = weights * (grad @ value.mT * kept - (grad * output).sum(-1, keepdim=True)) * call.scale_value
    shared = key.numel() // call.key.numel()  # the heads that share one key
    by_key = (x.unflatten(1, (-1, shared)).sum(2) for x in (slopes.mT @ query, (weights * kept).mT @ grad))
    return *(_laid_out(x, call) for x in (slopes @ key, *by_key)), None, torch.empty(0)


def _differentiate(backward, seeds, call, grad, *_):
    same = ["atten_mask", "keep_prob", "pre_tockens", "next_tockens", "inner_precise", "sparse_mode"]
    kept = ["softmax_max", "softmax_sum", "softmax_in", *seeds]
    options = {name: getattr(call, name) for name in same}
    options |= {name: getattr(call, f"result{n}") for n, name in enumerate(kept, 1)}
    inputs = (call.query, call.key, call.value, grad, call.head_num, call.input_layout)
    return backward(*inputs, attention_in=call.result0, scale_value=call.scale, **options)


for _version, _forward_rest, _backward_rest, _seeds in [
    (
        "",
        f"{_LISTS}, {_MODES}, Tensor? dropout_mask=None, int seed=0, int offset=0) -> ({_FOUR}, int, int, int)",
        f"int seed=0, int offset=0, int numels=0, {_LISTS}",
        ["seed", "offset", "numels"],
    ),
    (
        "_v3",
        f"{_LISTS_V3}, {_MODES}) -> ({_FOUR}, Tensor, Tensor)",
        f"Tensor? seed=None, Tensor? offset=None, {_LISTS_V3}",
        ["seed", "offset"],
    ),
]:
    _name, _grad = f"npu_fusion_attention{_version}", f"npu_fusion_attention_grad{_version}"
    kernel(f"{_name}({_FORWARD}, {_forward_rest}")(partial(_forward, _name))
    kernel(f"{_grad}({_BACKWARD}, {_backward_rest}, {_MODES}) -> ({_FOUR}, Tensor)")(
        partial(_backward, _grad)
    )
    _saves = "query key value atten_mask result0 result1 result2 result3 result4 result5"
    derivative(getattr(npu, _name).default, "query key value", _saves, outputs=(0, 1, 2, 3))(
        partial(_differentiate, getattr(npu, _grad), _seeds)
    )
