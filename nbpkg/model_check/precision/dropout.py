"""Switching dropout off, and nothing else."""

from typing import Any

from torch.overrides import TorchFunctionMode

_PLAIN = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_LOW_LEVEL = ("feature_dropout", "native_dropout")
# For each function, the position and the name of its rate, and the value that switches it off.
_RATES = {
    **dict.fromkeys(_PLAIN + _LOW_LEVEL, (1, "p", 0.0)),
    "scaled_dot_product_attention": (4, "dropout_p", 0.0),
    "multi_head_attention_forward": (10, "dropout_p", 0.0),
    "npu_fusion_attention": (9, "keep_prob", 1.0),
}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # their only float argument is the rate


class WithoutDropout(TorchFunctionMode):
    """Sets the rate to zero wherever torch is asked for dropout: by a module, a function or an attention."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        name = getattr(func, "__name__", "").partition(".")[0].rstrip("_")
        if name in _RECURRENT:
            args = [0.0 if isinstance(each, float) else each for each in args]
        elif name in _RATES:
            position, keyword, off = _RATES[name]
            if position < len(args):
                args[position] = off
            else:
                kwargs[keyword] = off
        return func(*args, **kwargs)
