"""`nbpkg.extract`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from nbpkg.adapters.legacy import legacy_block_adapters
from nbpkg.adapters.mcore import mcore_block_adapters
from nbpkg.adapters.records import BlockAdapter
from nbpkg.errors import Error
from nbpkg.extraction.adapted import AdaptedBlocks
from nbpkg.extraction.blocks import Blocks
from nbpkg.extraction.discovered import DiscoveredBlocks
from nbpkg.extraction.proof import prove
from nbpkg.runtime.meters import Meter
from nbpkg.stepping.loan import borrowed, check_model, device_of
from nbpkg.stepping.step import Loss, Step, check_inputs


def extract(
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    adapters: Sequence[BlockAdapter] | None = None,
    loss: Loss | None = None,
) -> Blocks:
    """Cuts a model into blocks, and proves that chaining them gives its loss and every gradient.

    Args:
        model: It is run where it lies, in training mode, and left as it was found.
        inputs: Its keyword arguments.
        adapters: Where to cut. A Megatron GPT gets its table, and any other model's blocks are discovered.
        loss: From the model's output to one number. By default the output's own loss, else the mean of its
            first floating tensor.

    Raises:
        nbpkg.Error: The blocks are not the model. The message names the one at fault.
    """
    check_model(model)
    with borrowed(model) as rewind:
        step = Step(model, check_inputs(inputs), loss, device_of(model), rewind)
        return proven_blocks(step, adapters, Meter())


def proven_blocks(step: Step, adapters: Sequence[BlockAdapter] | None, meter: Meter) -> Blocks:
    table = _table_for(step.model) if adapters is None else _checked(adapters)
    blocks = (
        AdaptedBlocks(step.model, step.inputs, table) if table else DiscoveredBlocks(step.model, step.inputs)
    )
    prove(blocks, step, meter)
    return blocks


def _table_for(model: nn.Module, prefix: str = "") -> list[BlockAdapter]:
    classes = {f"{cls.__module__}.{cls.__qualname__}" for cls in type(model).__mro__}
    for table in (mcore_block_adapters, legacy_block_adapters):
        if classes.intersection(table[-1].source_method_path):
            return [replace(each, module_path=f"{prefix}{each.module_path}".strip(".")) for each in table]
    if "module" in model._modules:  # DistributedDataParallel, Float16Module
        return _table_for(model.get_submodule("module"), f"{prefix}module.")
    return []


def _checked(adapters: Any) -> list[BlockAdapter]:
    """Any records with an adapter's fields will do, so a table may use Tinker's own classes."""
    if not isinstance(adapters, Sequence) or not adapters:
        raise Error("`adapters` must be a list of at least one BlockAdapter.")
    for index, adapter in enumerate(adapters):
        if not all(hasattr(adapter, field) for field in BlockAdapter.__dataclass_fields__):
            raise Error(f"adapters[{index}] is a {type(adapter).__name__}, not a BlockAdapter.")
        if adapter.block_name in [earlier.block_name for earlier in adapters[:index]]:
            raise Error(f"Two adapters are named {adapter.block_name!r}.")
        for field in (
            "source_method_path",
            "return_values",
            "append_method_signatures",
            "weight_param_module",
        ):
            if isinstance(value := getattr(adapter, field), str):
                raise Error(f"Adapter {adapter.block_name!r}: {field} must be a list, as in [{value!r}].")
        for name in adapter.append_method_signatures or []:
            if not name.isidentifier():
                raise Error(f"Adapter {adapter.block_name!r}: {name!r} cannot be the name of an argument.")
    return list(adapters)
