"""Seeing each operator that torch runs."""

from functools import partial
from typing import Any

from nbpkg.runtime import private
from nbpkg.runtime.private import TorchDispatchMode

RANDOM_LAYERS = ("attention", "rnn", "lstm", "gru")  # torch calls these random for their dropout


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that is given higher-order operators too, such as flex attention. They have no schema."""

    supports_higher_order_operators = True

    def __enter__(self) -> Any:
        if not hasattr(
            TorchDispatchMode, "supports_higher_order_operators"
        ):  # torch 2.7 has to be told of each
            for operator in private.higher_order_operators.values():
                if type(self) not in operator.python_key_table:
                    operator.py_impl(type(self))(partial(_dispatch, operator))
        return super().__enter__()


def _dispatch(operator: Any, mode: OperatorMode, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(operator, (), args, kwargs)


def is_higher_order(operator: Any) -> bool:
    return isinstance(operator, private.HigherOrderOperator)


def public_outputs(operator: Any) -> set[int]:
    """Returns the outputs whose meaning torch fixes on every device: the first, and the indices of a `topk`."""
    return {0} | {number for number, each in enumerate(operator._schema.returns) if each.name == "indices"}
