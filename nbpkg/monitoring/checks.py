"""Runs nbpkg's checks inside a watched job, on the call that its trainer made."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import nbpkg
from nbpkg.errors import Error, describe
from nbpkg.monitoring.calls import ModelCall
from nbpkg.results.verdict import Finding
from nbpkg.runtime.dispatch import tensors_in
from nbpkg.runtime.megatron.shims import is_megatron
from nbpkg.runtime.rng import save_rng_state

_OWN_GRADIENT = Finding(
    "trainer_loss",
    "note",
    "Backward started from the gradient that the trainer's loss gave. Operators outside the model were not run.",
)


def run_check(
    check: str, calls: list[ModelCall], models: list[Any], optimizer: Any, path: Path, step: int
) -> Finding:
    """Runs one check, saves its result beside `path`, and returns a finding that sums it up."""
    try:
        reached = [call for call in calls if call.output_gradients and call.batch]
        if not reached:
            raise Error("no model was called with a backward pass in this step")
        # The first micro-batch of the largest model. Of pipeline chunks, the last one has the loss.
        call = max(reached, key=lambda call: sum(each.numel() for each in call.module.parameters()))
        restore_rng = save_rng_state(call.device)
        try:
            result = _run(check, call, reached, models, optimizer, path)
        finally:
            restore_rng()
    except Exception as error:  # nothing may stop the job
        text = f"`{check}` could not run at step {step}: {describe(error).rstrip('.')}."
        return Finding("check_not_run", "inconclusive", text, "Fix that, or choose another check.")
    where = f"`run.results[{step}][{path.stem!r}]`"
    if result is None or result.ok:
        return Finding("check", "note", f"The result of `{check}` is in {where}.")
    text = f"`{check}` at step {step}: {result.verdict.headline}"
    return Finding("check", result.verdict.status, text, f"See {where}.")


def _run(
    check: str, call: ModelCall, calls: list[ModelCall], models: list[Any], optimizer: Any, path: Path
) -> Any:
    model: Any = call.module
    batch: Any = call.batch
    if check == "audit":
        result: Any = nbpkg.audit(models[0] if len(models) == 1 else torch.nn.ModuleList(models), optimizer)
        return result.save(path) and result
    last = call
    if is_megatron(model):
        model = models
        last = next(each for each in calls if each.module is models[-1])
    options: dict[str, Any] = {"device": call.device, "autocast": call.autocast, "loss": _trainer_loss(last)}
    if check == "record":
        nbpkg.record(model, batch, path.with_suffix(".safetensors"), **options)
        return None
    result = getattr(nbpkg, check)(
        model, batch, **options, **({} if check == "precision" else {"progress": False})
    )
    result._add_findings([_OWN_GRADIENT])
    inside = {id(each) for each in call.module.parameters()}
    if model is not models and any(
        p.requires_grad and id(p) not in inside for each in models for p in each.parameters()
    ):
        text = f"The trainer calls several modules, and only the largest, {call.name or 'the first'}, was checked."
        result._add_findings(
            [Finding("part_of_step", "inconclusive", text, "Call them from one module's `forward`.")]
        )
    result.save(path)
    return result


def _trainer_loss(call: ModelCall) -> Callable[[Any], Tensor]:
    """Returns a loss with the same gradient as the trainer's, whatever code computed that."""
    # An output that another was computed from, as logits are for a loss, got its gradient through that one.
    pending = [
        earlier for index in call.output_gradients for earlier, _ in call.output_nodes[index].next_functions
    ]
    upstream = set()
    while pending:
        if (node := pending.pop()) is not None and node not in upstream:
            upstream.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    gradients = {n: each for n, each in call.output_gradients.items() if call.output_nodes[n] not in upstream}

    def trainer_loss(output: Any) -> Tensor:
        outputs = tensors_in(output)
        return sum((outputs[n] * each.to(outputs[n])).sum() for n, each in gradients.items())  # type: ignore[return-value]

    return trainer_loss
