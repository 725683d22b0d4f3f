"""Adds kernels, operators and derivatives to the device, under the dispatch keys that torch_npu uses."""

import itertools
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch.autograd.function import BackwardCFunction

from tests.ascend import simulator

aten, npu = torch.ops.aten, torch.ops.npu
KERNELS = {}  # an operator's kernel on the host's tensors, where that is not the CPU's own
COMPOSITES = {}  # torch_npu's own decompositions, on the device's tensors
DEFINED = []  # the operators in the `npu` namespace
_libraries = {"aten": torch.library.Library("aten", "IMPL"), "npu": torch.library.Library("npu", "FRAGMENT")}
_leftovers = itertools.count(1)


def register(operator, key, function):
    _libraries[operator.namespace].impl(operator, function, key)


def on_device(operator):
    """Gives an operator a kernel of the device's own, so that torch no longer decomposes it."""
    register(operator, "PrivateUse1", lambda *args, **kwargs: simulator.run(operator, args, kwargs))


def kernel(*operators):
    """Decorates what these operators compute. A schema defines an operator of torch_npu's, with no CPU kernel."""

    def add(function):
        for operator in operators:
            if isinstance(operator, str):
                operator = getattr(npu, _libraries["npu"].define(operator)).default
                DEFINED.append(operator)
                on_device(operator)
            KERNELS[operator] = function
        return function

    return add


def composite(operator):
    """Decorates torch_npu's own decomposition. It runs above autograd, so modes see its parts."""

    def add(function):
        register(operator, "AutogradPrivateUse1", function)
        on_device(operator)
        COMPOSITES[operator] = function
        return function

    return add


@cache
def _defaults(operator):
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def by_name(operator, args, kwargs):
    return _defaults(operator) | dict(zip(_defaults(operator), args, strict=False)) | kwargs


def derivative(operator, inputs, saves, outputs=(0,)):
    """Decorates an entry of derivatives.yaml: `formula(call, *gradients)` gives the gradients of `inputs`.

    `call` has the arguments by name, and `needs`. Of the tensors it has only `saves`, where outputs are `result0`
    and so on, and `input_shape` and `input_dtype` of the first input. `outputs` are the differentiable ones.
    Unlike a generated wrapper, it saves the inputs after the kernel has run, so a checkpoint cannot stop before it.
    """
    inputs, saves = inputs.split(), saves.split()

    def add(formula):
        def forward(ctx, call, named, *_):
            with torch.set_grad_enabled(True):  # as it is in a generated wrapper
                result = call()
            results = result if isinstance(result, tuple) else (result,)
            known = named | {f"result{n}": each for n, each in enumerate(results)}
            tensors = {name: x for name, x in known.items() if isinstance(x, torch.Tensor)}
            ctx.names = [name for name in saves if name in tensors]
            ctx.save_for_backward(*(tensors[name] for name in ctx.names))
            ctx.rest = {name: x for name, x in known.items() if name not in tensors}
            ctx.rest |= {"input_shape": named[inputs[0]].shape, "input_dtype": named[inputs[0]].dtype}
            others = [x for n, x in enumerate(results) if n not in outputs and isinstance(x, torch.Tensor)]
            ctx.mark_non_differentiable(*others)
            ctx.set_materialize_grads(False)
            return result

        def backward(ctx, *gradients):
            gradients, needs = [gradients[n] for n in outputs], list(ctx.needs_input_grad[2:])
            if all(each is None for each in gradients):
                return (None,) * (2 + len(inputs))
            saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
            found = formula(SimpleNamespace(**ctx.rest, **saved, needs=needs), *gradients)
            found = found if isinstance(found, tuple | list) else [found]
            return None, None, *(x if needed else None for x, needed in zip(found, needs, strict=False))

        apply = _hidden_function(
            operator._overloadpacket.__name__.title().replace("_", ""), forward, backward
        )

        def with_autograd(*args, **kwargs):
            def call():
                with torch._C._AutoDispatchBelowAutograd():
                    return operator(*args, **kwargs)

            named = by_name(operator, args, kwargs)
            tracked = [named[name] for name in inputs]
            if torch.is_grad_enabled() and any(x.requires_grad for x in tracked):
                return apply(call, named, *tracked)
            return call()

        register(operator, "AutogradPrivateUse1", with_autograd)
        return formula

    return add


def _hidden_function(name, forward, backward):
    """Returns the `apply` of a Function that, like torch_npu's C++ nodes, escapes whoever patches Functions."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(name, (torch.autograd.Function,), methods)
    for method in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():
        setattr(function._backward_cls, method, vars(BackwardCFunction)[method])
    return partial(vars(torch._C._FunctionBase)["apply"], function)


def unwritten(shape, dtype):
    """Memory that a kernel allocates and never writes. It may hold anything, so it holds what shows if it is read."""
    return torch.full(shape, torch.nan if dtype.is_floating_point else next(_leftovers), dtype=dtype)


def widened(*tensors):
    """Vector kernels compute half types in float32."""
    return [x if x is None else x.float() for x in tensors]
