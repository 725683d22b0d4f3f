"""Switches dropout off, and nothing else."""

from typing import Any

from torch.overrides import TorchFunctionMode

# The names of the argument that controls dropout, each with the value that switches it off.
DROPOUT_OFF = {"p": 0.0, "dropout_p": 0.0, "keep_prob": 1.0}

_PLAIN = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_LOW_LEVEL = ("feature_dropout", "native_dropout")
# For each function, the position and the name of that argument.
_ARGUMENTS = {
    **dict.fromkeys(_PLAIN + _LOW_LEVEL, (1, "p")),
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
    "npu_fusion_attention": (9, "keep_prob"),
}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # their only float argument is the dropout probability


class WithoutDropout(TorchFunctionMode):
    """Switches dropout off wherever torch is asked for it: by a module, a function or an attention kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        name = getattr(func, "__name__", "").partition(".")[0].rstrip("_")
        if name in _RECURRENT:
            args = [0.0 if isinstance(each, float) else each for each in args]
        elif name in _ARGUMENTS:
            position, keyword = _ARGUMENTS[name]
            if position < len(args):
                args[position] = DROPOUT_OFF[keyword]
            else:
                kwargs[keyword] = DROPOUT_OFF[keyword]
        return func(*args, **kwargs)
