"""`nbpkg.extract`."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from torch import nn

from nbpkg.adapters.legacy import legacy_block_adapters
from nbpkg.adapters.mcore import mcore_block_adapters
from nbpkg.adapters.records import BlockAdapter
from nbpkg.errors import Error
from nbpkg.extraction.blocks import Blocks
from nbpkg.extraction.cutting.adapted import AdaptedBlocks
from nbpkg.extraction.discovery.discovered import DiscoveredBlocks
from nbpkg.extraction.proof import prove
from nbpkg.runtime.meters import Meter
from nbpkg.step.autocast import active_autocast
from nbpkg.step.batch import Inputs, read_batch
from nbpkg.step.loss import Loss
from nbpkg.step.session import open_session
from nbpkg.step.step import Step
from nbpkg.step.wrappers import as_module, nesting


def extract(
    model: nn.Module | Sequence[nn.Module],
    inputs: Inputs,
    *,
    adapters: Sequence[BlockAdapter] | None = None,
    loss: Loss | None = None,
) -> Blocks:
    """Cuts a model into blocks, and proves that chaining them gives its loss and every gradient.

    Args:
        model: Bare or wrapped. It is run where it lies, in training mode, and left as it was found.
        inputs: A dict of its keyword arguments, or a tuple, a list or one tensor for its positional ones.
        adapters: Where to cut. A Megatron GPT gets its table, and any other model's blocks are discovered.
        loss: `loss(output)`, or a criterion, whose target is then the last of `inputs`. By default the output's
            own loss, else the sum of a dict of losses, else the mean of its first floating tensor.

    Returns:
        The blocks by name, in order. Each can be called and has its `.source`, and `.run()` chains them.

    Raises:
        nbpkg.Error: The blocks are not the model. The message names the one at fault.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))
        >>> blocks = nbpkg.extract(model, torch.randn(4, 8))
        >>> blocks.names, blocks.proof
        (['Linear 0', 'Linear 1', 'loss'], 'bit for bit')
    """
    module = as_module(model)
    batch = read_batch(inputs, module, loss)
    with open_session(module, beside=[loss]) as session:
        return proven_blocks(Step(session, batch, loss, active_autocast(session.device)), adapters, Meter())


def proven_blocks(step: Step, adapters: Sequence[BlockAdapter] | None, meter: Meter) -> Blocks:
    blocks: Blocks
    if found := _built_in_table(step.model) if adapters is None else _placed(_checked(adapters), step.model):
        table, core = found
        blocks = AdaptedBlocks(step.model, step.batch, table, core)
    else:
        blocks = DiscoveredBlocks(step.model, step.batch)
    prove(blocks, step, meter)
    return blocks


_Table = tuple[list[BlockAdapter], nn.Module]  # adapters, and the module inside the wrappers that they cut


def _built_in_table(model: nn.Module) -> _Table | None:
    for path, core in _unwrapped(model).items():
        classes = {f"{cls.__module__}.{cls.__qualname__}" for cls in type(core).__mro__}
        for table in (mcore_block_adapters, legacy_block_adapters):
            if classes.intersection(table[-1].source_method_path):
                return _below(path, table), core
    return None


def _placed(adapters: list[BlockAdapter], model: nn.Module) -> _Table:
    """Takes a table whose paths start either at the model or inside its wrappers."""
    cores = _unwrapped(model)
    paths = {adapter.module_path for adapter in adapters}
    for prefix, core in cores.items():
        if paths <= dict(core.named_modules(remove_duplicate=False)).keys():
            adapters = _below(prefix, adapters)
            break
    around_all = [p for p in cores if not p or all(f"{a.module_path}.".startswith(f"{p}.") for a in adapters)]
    return adapters, cores[around_all[-1]]


def _unwrapped(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the model, and what each of DistributedDataParallel, Float16Module and the like holds."""
    return {path: each for path, each in nesting(model).items() if "model" not in path}


def _below(path: str, adapters: list[BlockAdapter]) -> list[BlockAdapter]:
    moved = []
    for adapter in adapters:
        values = {field.name: getattr(adapter, field.name) for field in fields(BlockAdapter)}
        values["module_path"] = f"{path}.{adapter.module_path}".strip(".")
        moved.append(BlockAdapter(**values))
    return moved


def _checked(adapters: Any) -> list[BlockAdapter]:
    """Returns the adapters. Any records with their fields will do, so a table may use Tinker's own classes."""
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
