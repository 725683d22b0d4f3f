"""`nbpkg.extract`: chooses between adapters and discovery, and checks the resulting blocks."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from torch import nn

from nbpkg.adapters.legacy import legacy_block_adapters
from nbpkg.adapters.mcore import mcore_block_adapters
from nbpkg.adapters.records import BlockAdapter
from nbpkg.errors import Error
from nbpkg.extraction.adapted import AdaptedBlocks
from nbpkg.extraction.blocks import Blocks
from nbpkg.extraction.discovered import DiscoveredBlocks
from nbpkg.extraction.equivalence import check_equivalence
from nbpkg.extraction.source import class_paths
from nbpkg.runtime.meters import Meter
from nbpkg.step.batch import Inputs
from nbpkg.step.loss import Loss
from nbpkg.step.prepare import prepare
from nbpkg.step.session import open_session
from nbpkg.step.step import Step
from nbpkg.step.wrappers import nesting

_Table = tuple[Sequence[BlockAdapter], nn.Module]  # adapters, and the unwrapped module that they cut
_FIELDS = [field.name for field in fields(BlockAdapter)]
_LIST_FIELDS = ["source_method_path", "return_values", "append_method_signatures", "weight_param_module"]


def extract(
    model: nn.Module | Sequence[nn.Module],
    inputs: Inputs,
    *,
    adapters: Sequence[BlockAdapter] | None = None,
    loss: Loss | None = None,
) -> Blocks:
    """Cuts a model into blocks, and checks that chaining them gives its loss and every gradient.

    Args:
        model: Bare or wrapped. It runs on its own device, in training mode, and is left unchanged.
        inputs: A dict of its keyword arguments, or a tuple, a list or one tensor for its positional ones.
        adapters: Where to cut. A Megatron GPT gets its table, and any other model's blocks are discovered.
        loss: `loss(output)`, or a criterion, whose target is then the last of `inputs`. By default the output's
            own loss, else the sum of a dict of losses, else the mean of its first floating tensor.

    Returns:
        The blocks by name, in order. Each can be called and has its `.source`, and `.run()` chains them.

    Raises:
        nbpkg.Error: The blocks do not reproduce the model. The message names the faulty one.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))
        >>> blocks = nbpkg.extract(model, torch.randn(4, 8))
        >>> blocks.names, blocks.proof
        (['Linear 0', 'Linear 1', 'loss'], 'bit for bit')
    """
    with open_session(prepare(model, loss=loss, move=False)) as session:
        return checked_blocks(Step(session, inputs), adapters, Meter())


def checked_blocks(step: Step, adapters: Sequence[BlockAdapter] | None, meter: Meter) -> Blocks:
    """Returns the model's blocks, once they have passed the equivalence check. `meter` measures their run."""
    table = _built_in_table(step.model) if adapters is None else _user_table(adapters, step.model)
    blocks = (
        AdaptedBlocks(step.model, step.batch, *table) if table else DiscoveredBlocks(step.model, step.batch)
    )
    check_equivalence(blocks, step, meter)
    return blocks


def _built_in_table(model: nn.Module) -> _Table | None:
    for path, core in _wrapper_levels(model).items():
        for table in (mcore_block_adapters, legacy_block_adapters):
            if class_paths(core).keys() & table[-1].source_method_path:
                return _prefixed(table, path), core
    return None


def _user_table(adapters: Sequence[BlockAdapter], model: nn.Module) -> _Table:
    """Accepts a table whose paths start either at the model or inside its wrappers."""
    _validate(adapters)
    levels, paths = _wrapper_levels(model), {adapter.module_path for adapter in adapters}
    for prefix, core in levels.items():
        if paths <= dict(core.named_modules(remove_duplicate=False)).keys():
            adapters = _prefixed(adapters, prefix)
            break
    enclosing = [p for p in levels if not p or all(f"{a.module_path}.".startswith(f"{p}.") for a in adapters)]
    return adapters, levels[enclosing[-1]]


def _wrapper_levels(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the model, and the module inside each of DistributedDataParallel, Float16Module and the like."""
    return {path: each for path, each in nesting(model).items() if "model" not in path}


def _prefixed(adapters: Sequence[BlockAdapter], path: str) -> list[BlockAdapter]:
    copies = [BlockAdapter(*(getattr(adapter, name) for name in _FIELDS)) for adapter in adapters]
    return [replace(each, module_path=f"{path}.{each.module_path}".strip(".")) for each in copies]


def _validate(adapters: Any) -> None:
    """Any record with the right fields is accepted, so a table may use Tinker's own classes."""
    if not isinstance(adapters, Sequence) or not adapters:
        raise Error("`adapters` must be a list of at least one BlockAdapter.")
    for index, adapter in enumerate(adapters):
        if not all(hasattr(adapter, field) for field in _FIELDS):
            raise Error(f"adapters[{index}] is a {type(adapter).__name__}, not a BlockAdapter.")
        if adapter.block_name in [earlier.block_name for earlier in adapters[:index]]:
            raise Error(f"Two adapters are named {adapter.block_name!r}.")
        for field in _LIST_FIELDS:
            if isinstance(value := getattr(adapter, field), str):
                raise Error(f"Adapter {adapter.block_name!r}: {field} must be a list, as in [{value!r}].")
        for name in adapter.append_method_signatures or []:
            if not name.isidentifier():
                raise Error(f"Adapter {adapter.block_name!r}: {name!r} cannot be the name of an argument.")
