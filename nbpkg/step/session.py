"""A session: put a model in a state to run training steps, and restore it exactly afterwards.

A session first takes a snapshot of everything that a step could change, and itself changes only attributes. On exit
it restores whatever differs. `reachable` finds that state, and docs/models.md says what is left out.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from inspect import getattr_static
from typing import Any

import torch
from torch import Tensor, nn

from nbpkg.errors import Error
from nbpkg.results.verdict import Finding, listed
from nbpkg.runtime import private, ranks
from nbpkg.runtime.devices import selected
from nbpkg.runtime.megatron import shims as megatron
from nbpkg.step import fsdp, optimizer, wrappers
from nbpkg.step.prepare import Setup
from nbpkg.step.proxies import Proxies, accumulate_main_grad, install, make_proxies
from nbpkg.step.reachable import Reachable, reachable
from nbpkg.step.snapshot import CopyOnWrite, Snapshot, save_autograd_and_rng
from nbpkg.step.tensors import memory_of

ORIGIN_FINDINGS = "_nbpkg_findings"  # the attribute in which an example model lists its own findings
_FUSIONS = ("gradient_accumulation_fusion", "gemm_gradient_accumulation_fusion")


@dataclass
class Session(Setup):
    """A setup whose model is ready for training steps. One that is built directly restores nothing."""

    findings: list[Finding] = field(default_factory=list)  # how these steps differ from real training
    roots: list[Any] = field(default_factory=list)  # all preserved state is reachable from these
    leaves: list[Tensor] = field(default_factory=list)  # all that gets a gradient, also outside the model
    unused_tensors: list[Tensor] = field(default_factory=list)  # the user's, which only take up memory
    originals: dict[int, Tensor] = field(default_factory=dict)  # the user's tensors, by the id of their proxy
    start: Snapshot | None = None

    def restore(self) -> None:
        """Undoes all changes since the session opened, except those to gradients and RNG state."""
        if self.start:
            self.start.restore()

    def original(self, tensor: Tensor) -> Tensor:
        """Returns the user's own tensor behind a proxy."""
        return self.originals.get(id(tensor), tensor)

    def _note(self, code: str, text: str) -> None:
        self.findings.append(Finding(code, "note", text))

    def _warn(self, code: str, text: str, advice: str) -> None:
        self.findings.append(Finding(code, "warning", text, advice))


@contextmanager
def running_on(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Provides the context that calling the model needs: the current device, Megatron's shims and eager mode."""
    with ExitStack() as stack:
        stack.enter_context(selected(device))
        if megatron.is_megatron(model):
            stack.enter_context(megatron.cuda_shims(device))
        if wrappers.is_compiled(model):  # a compiled graph has no module boundaries
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def open_session(setup: Setup, *, plain: bool = False) -> Iterator[Session]:
    """Yields the model in training mode, moved and cast on copies, and restores it whatever happens.

    Args:
        setup: What `prepare` returned.
        plain: For checking values instead of measuring. FSDP2's shards are gathered, and every gradient goes to
            `.grad`. A weight is backed up only when an operator writes to it, which saves host memory and slows
            every operator.
    """
    if torch.is_inference_mode_enabled():
        raise Error("A training step cannot run under torch.inference_mode().")
    private.check_torch()
    session, model = Session(**vars(setup)), setup.model
    objects = reachable([model, setup.loss, setup.optimizer]).objects
    # A loss may call a discriminator or a teacher. Those are restored too, but neither moved nor cast.
    modules = nn.ModuleList(each for each in objects if isinstance(each, nn.Module))
    sharded = fsdp.fsdp_states(modules)
    session.roots = [model, setup.loss, setup.optimizer, *sharded.values(), megatron.global_args()]
    with ranks.rank_group(wrappers.sharing_ranks(model, objects)), ExitStack() as stack:
        if not plain:
            fsdp.check_sharded(model, setup.device if setup.move else None, setup.dtype)
        stack.enter_context(running_on(model, setup.device))
        stack.enter_context(torch.enable_grad())
        wrappers.wait_for_collectives(modules)
        wrappers.gather_parameters(model)
        for module in sharded:  # after a forward pass alone, the root still has its weights gathered
            module.reshard()  # type: ignore[operator]
        _check_optimizer(session)

        found, proxies = reachable(session.roots), _make_proxies(session, modules, plain)
        session.originals = {id(proxies[id(t)]): t for t in found.tensors if id(t) in proxies}
        moved = {id(t): t for t in session.originals.values() if memory_of(t) != memory_of(proxies[id(t)])}
        # Buffers do not count: Megatron moves its rotary table only at first use.
        weights_moved = any(tensor.requires_grad for tensor in moved.values())
        if weights_moved:
            optimizer.check_movable(setup.optimizer)

        in_use = replace(found, tensors=[tensor for tensor in found.tensors if id(tensor) not in moved])
        snapshots = [Snapshot(in_use, copy_on_write=plain)]
        stack.callback(snapshots[0].restore, save_autograd_and_rng(found, setup.device))
        if megatron.is_megatron(model):
            stack.enter_context(megatron.isolated_globals(model))
        if plain:
            stack.enter_context(CopyOnWrite(snapshots))

        main_grads = [tensor.main_grad for tensor in moved.values() if hasattr(tensor, "main_grad")]
        session.unused_tensors = [*moved.values(), *main_grads, *_detach_gradients(found)]
        install(proxies, found.objects)
        for text in wrappers.bypass_data_parallelism(modules):
            session._note("data_parallelism", text)
        _note_differences(session)
        (_make_plain if plain else _use_gradient_buffers)(session)
        _set_training_mode(session)
        optimizer.detach_optimizer(setup.optimizer, weights_moved)

        found = reachable(session.roots)
        session.leaves = [tensor for tensor in found.tensors if tensor.is_leaf and tensor.requires_grad]
        session.start = Snapshot(found, copy_on_write=plain, earlier=snapshots[0])
        snapshots.append(session.start)
        ranks.barrier()
        yield session


def _check_optimizer(session: Session) -> None:
    if session.optimizer is not None and (missed := optimizer.not_updated(session.optimizer, session.model)):
        text = f"The optimizer does not hold {len(missed)} trainable parameters, such as {missed[0]}."
        advice = "They are neither updated nor cleared. Add them to it, or freeze them."
        session._warn("not_in_optimizer", text, advice)


def _make_proxies(session: Session, modules: nn.Module, plain: bool) -> Proxies:
    """Returns proxies for all `modules`. Only those of the model and of a criterion are moved and cast."""
    device, dtype = session.device if session.move else None, session.dtype
    proxies = {} if fsdp.fsdp_states(modules) else make_proxies(modules, None, None)
    if isinstance(session.loss, nn.Module) and not fsdp.fsdp_states(session.loss):
        proxies |= make_proxies(session.loss, device, dtype)
    if plain or not fsdp.fsdp_states(session.model):
        proxies |= make_proxies(session.model, device, dtype)
        proxies |= fsdp.gathered_proxies(session.model, device, dtype)
    return proxies


def _detach_gradients(found: Reachable) -> list[Tensor]:
    """Removes the user's gradients from their tensors, so that nothing accumulates into them, and returns them."""
    gradients = []
    for tensor in found.tensors:
        if tensor.is_leaf and tensor.grad is not None:
            gradients.append(tensor.grad)
            tensor.grad = None
    return gradients


def _note_differences(session: Session) -> None:
    model = session.model
    if isinstance(model, wrappers.PipelineChunks):
        text = "Only this rank's pipeline chunks ran, each on the last one's output or on noise."
        session._note("pipeline_chunks", text)
    elif any(vars(module).get("post_process") is False for module in wrappers.nesting(model).values()):
        text = "One micro-batch ran. A pipeline's first stage holds several at once."
        session._note("one_micro_batch", text)
    if any(getattr(tensor, "_post_accumulate_grad_hooks", None) for tensor in session.originals.values()):
        session._note("gradient_hooks", "Hooks that run once a gradient is accumulated were not run.")
    session.findings += [each for module in model.modules() for each in vars(module).get(ORIGIN_FINDINGS, ())]


def _set_training_mode(session: Session) -> None:
    """Calls `train()` if needed, and keeps each patched `forward`, which transformers' `train()` may replace."""
    # PEFT leaves a new wrapper in training mode around a model that was loaded in eval mode.
    if all(module.training for module in wrappers.nesting(session.model).values()):
        return
    patches = {
        name: (module, patch)
        for name, module in session.model.named_modules()
        if (patch := vars(module).get("forward"))
        and getattr(patch, "__func__", None) is not getattr_static(type(module), "forward")
    }
    session.model.train()
    lost = [name for name, (module, patch) in patches.items() if vars(module).get("forward") is not patch]
    for module, patch in patches.values():
        vars(module)["forward"] = patch
    if lost:
        text = f"`model.train()` removes the patched `forward` of {listed(lost)}. This check kept it."
        session._warn("patch_removed_by_train", text, "To train with it, patch after calling `train()`.")


def _make_plain(session: Session) -> None:
    """Switches off FSDP2, `main_grad` and gradient-accumulation fusion."""
    if fsdp.fsdp_states(session.model):
        fsdp.remove_hooks(session.model, session.dtype)
        session._note("data_parallelism", "FSDP2's gathering and reduction were not run.")
    for parameter in session.model.parameters():
        if id(parameter) in session.originals:
            vars(parameter).pop("main_grad", None)
    settings = [vars(each) for each in reachable(session.roots).objects]  # layers, configs and flags
    fusing = [(each, key) for each in settings for key in _FUSIONS if each.get(key)]
    for each, key in fusing:
        each[key] = False
    if fusing:
        text = "Gradient-accumulation fusion was switched off, so its kernel was not checked."
        advice = "If you suspect it, train with `--no-gradient-accumulation-fusion` and compare the losses."
        session._warn("fusion_off", text, advice)


def _use_gradient_buffers(session: Session) -> None:
    """Accumulates gradients into a buffer wherever the wrapper would, since that saves memory."""
    viewing = [each for each in wrappers.torch_ddp(session.model) if each.gradient_as_bucket_view]
    bucketed = {id(parameter) for wrapper in viewing for parameter in wrapper.parameters()}
    for parameter in session.model.parameters():
        if id(parameter) not in session.originals or not parameter.requires_grad:
            continue
        attributes, original = vars(parameter), session.original(parameter)
        if id(parameter) in bucketed:
            attributes["main_grad"] = torch.zeros_like(parameter)
        elif "main_grad" in attributes and memory_of(original) != memory_of(parameter):
            attributes["main_grad"] = torch.zeros_like(attributes["main_grad"], device=parameter.device)
        if "main_grad" in attributes:
            parameter.register_post_accumulate_grad_hook(accumulate_main_grad)
