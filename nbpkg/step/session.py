"""Borrowing a model, and giving it back as it was.

A session first notes all that a step could change, and changes nothing but attributes itself. At its end it puts
back what differs. docs/wrappers.md says what that covers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from inspect import getattr_static
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from nbpkg.errors import Error
from nbpkg.results.verdict import Finding, listed
from nbpkg.runtime import private, ranks
from nbpkg.runtime.devices import selected
from nbpkg.runtime.megatron import shims as megatron
from nbpkg.runtime.randomness import save_random_state
from nbpkg.step import sharding, update, wrappers
from nbpkg.step.chunks import Chunks
from nbpkg.step.proxies import Proxies, gather_into_main_grad, install, make_proxies
from nbpkg.step.reach import Reach, reach
from nbpkg.step.snapshot import Repair, Snapshot, carry_out, generator_repair
from nbpkg.step.tensors import device_of, memory_of
from nbpkg.step.values import CopyOnWrite, Values

ORIGIN_FINDINGS = "_nbpkg_findings"  # the attribute in which a model that we built says what is random in it
_FUSIONS = ("gradient_accumulation_fusion", "gemm_gradient_accumulation_fusion")


@dataclass
class Session:
    """A model that is lent for training steps."""

    model: nn.Module
    device: torch.device
    optimizer: Any = None
    rewind: Callable[[], None] = lambda: None  # to the start of the session, but for generators
    findings: list[Finding] = field(default_factory=list)  # on how this differs from real training
    set_aside: list[Tensor] = field(default_factory=list)  # the user's tensors that no step uses
    roots: list[Any] = field(default_factory=list)  # all that is lent can be reached from these
    leaves: list[Tensor] = field(default_factory=list)  # all that takes a gradient, also outside the model
    originals: dict[int, Tensor] = field(default_factory=dict)  # by the id of their stand-ins

    def note(self, code: str, text: str) -> None:
        self.findings.append(Finding(code, "note", text))

    def original(self, tensor: Tensor) -> Tensor:
        """Returns the user's own tensor behind a lent one."""
        return self.originals.get(id(tensor), tensor)


@contextmanager
def running_on(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Provides what a call of the model needs around it."""
    with ExitStack() as stack:
        stack.enter_context(selected(device))
        if megatron.is_megatron(model):
            stack.enter_context(megatron.cuda_shims(device))
        if wrappers.is_compiled(model):  # a compiled graph has no edges between its blocks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def open_session(
    model: nn.Module,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    beside: Sequence[Any] = (),
    optimizer: Any = None,
    whole: bool = False,
    keep_weights: bool = True,
) -> Iterator[Session]:
    """Lends the model in training mode. Whatever happens, it then goes back as it came.

    Args:
        model: What `as_module` returned.
        device: Where to run it, on copies. By default, where it lies.
        dtype: What to cast it to, on copies.
        beside: What else a step calls, such as a criterion.
        optimizer: What `as_optimizer` returned.
        whole: Lend it as a plain model: FSDP2's shards gathered, and every gradient in `.grad`.
        keep_weights: Copy all weights to the host now. Otherwise each is copied if an operator writes to it,
            which saves memory and slows every operator.
    """
    if torch.is_inference_mode_enabled():
        raise Error("A training step cannot run under torch.inference_mode().")
    private.check_torch()
    session = Session(model, device or device_of(model), optimizer)
    objects = reach([model, *beside, optimizer]).objects
    # A loss may call a discriminator or a teacher. Those are kept safe too, and run as they are.
    everything = nn.ModuleList(each for each in objects if isinstance(each, nn.Module))
    states = sharding.fsdp_states(everything)
    session.roots = roots = [model, *beside, optimizer, *states.values(), megatron.global_args()]
    with ExitStack() as stack:
        stack.enter_context(ranks.together(wrappers.sharing_ranks(model, objects)))
        if not whole:
            sharding.check_sharded(model, device, dtype)
        stack.enter_context(running_on(model, session.device))
        stack.enter_context(torch.enable_grad())
        wrappers.finish_transfers(everything)
        wrappers.gather_parameters(model)
        for module in states:  # after a forward pass alone, the outermost still has its weights gathered
            module.reshard()  # type: ignore[operator]
        if optimizer is not None and (missed := update.not_updated(optimizer, model)):
            text = f"The optimizer does not hold {len(missed)} trainable parameters, such as {missed[0]}."
            advice = "They are neither updated nor cleared. Add them to it, or freeze them."
            session.findings.append(Finding("not_in_optimizer", "warning", text, advice))

        found = reach(roots)
        stand_ins = _stand_ins(everything, None, None, whole=False)
        for criterion in (each for each in beside if isinstance(each, nn.Module)):
            stand_ins |= _stand_ins(criterion, device, dtype, whole=False)
        stand_ins |= _stand_ins(model, device, dtype, whole)
        session.originals = {id(stand_ins[id(t)]): t for t in found.tensors if id(t) in stand_ins}
        moved = [t for t in session.originals.values() if memory_of(t) != memory_of(stand_ins[id(t)])]
        has_moved_weights = any(
            t.requires_grad for t in moved
        )  # Megatron moves its rotary table only at first use
        if has_moved_weights and optimizer is not None:
            update.check_movable(optimizer)
        untouched = {id(tensor) for tensor in moved}
        keepers = [Values([t for t in found.tensors if id(t) not in untouched], keep_weights)]
        snapshot, repairs = Snapshot(found), _other_repairs(found, session.device)
        stack.callback(lambda: carry_out(chain(snapshot.repairs(), keepers[0].repairs(), repairs)))
        if megatron.is_megatron(model):
            stack.enter_context(megatron.own_scratch_space(model))
        if not keep_weights:
            stack.enter_context(CopyOnWrite(keepers))

        session.set_aside = [*moved, *(t.main_grad for t in moved if hasattr(t, "main_grad"))]
        session.set_aside += _take_gradients(found)
        install(stand_ins, found.objects)
        for text in wrappers.bypass_data_parallelism(everything):
            session.note("data_parallelism", text)
        _as_in_training(session, dtype, whole)
        if optimizer is not None:
            update.prepare(optimizer, has_moved_weights)

        lent = reach(roots)
        session.leaves = [tensor for tensor in lent.tensors if tensor.is_leaf and tensor.requires_grad]
        start = Snapshot(lent)
        keepers.append(Values(lent.tensors, keep_weights, keepers[0]))
        session.rewind = lambda: carry_out(chain(start.repairs(), keepers[1].repairs()))
        ranks.check_in()
        yield session


def _stand_ins(
    model: nn.Module, device: torch.device | None, dtype: torch.dtype | None, whole: bool
) -> Proxies:
    if not sharding.fsdp_states(model):
        return make_proxies(model, device, dtype)
    if whole:
        return make_proxies(model, device, dtype) | sharding.gathered_stand_ins(model, device, dtype)
    return {}


def _other_repairs(found: Reach, device: torch.device) -> list[Repair]:
    repairs = [generator_repair(generator) for generator in found.generators]
    repairs += [("the random state", save_random_state(device))]
    repairs += [("Megatron's random state", megatron.save_tracker_state())]
    for tensor in found.tensors:
        if tensor.is_leaf:
            repairs.append(("a gradient", partial(_give_back, tensor, tensor.grad, tensor.requires_grad)))
        if not tensor.is_inference() and not nn.parameter.is_lazy(tensor):
            repairs.append(("a tensor's version", private.version_repair(tensor)))
    return repairs


def _give_back(tensor: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    if tensor.requires_grad != requires_grad:
        (tensor if tensor.is_leaf else tensor.detach_()).requires_grad_(requires_grad)
    if tensor.grad is not gradient:
        tensor.grad = gradient


def _take_gradients(found: Reach) -> list[Tensor]:
    """Takes the user's gradients off their tensors, so that nothing adds to them, and returns them."""
    gradients = []
    for tensor in found.tensors:
        if tensor.is_leaf and tensor.grad is not None:
            gradients.append(tensor.grad)
            tensor.grad = None
    return gradients


def _as_in_training(session: Session, dtype: torch.dtype | None, whole: bool) -> None:
    model = session.model
    if isinstance(model, Chunks):
        session.note(
            "pipeline_chunks",
            "Only this rank's pipeline chunks ran, each on the last one's output or on noise.",
        )
    elif any(vars(module).get("post_process") is False for module in wrappers.nesting(model).values()):
        session.note(
            "one_micro_batch", "One micro-batch ran. A pipeline's first stage holds several at once."
        )
    if any(getattr(tensor, "_post_accumulate_grad_hooks", None) for tensor in session.originals.values()):
        session.note("gradient_hooks", "Hooks that run once a gradient is accumulated were not run.")
    session.findings += [each for module in model.modules() for each in vars(module).get(ORIGIN_FINDINGS, ())]
    if whole:
        _make_plain(session, dtype)
    else:
        _use_gradient_buffers(session)
    # PEFT leaves a new wrapper in training mode around a model that was loaded for evaluation.
    if not all(module.training for module in wrappers.nesting(model).values()):
        _train(session)


def _train(session: Session) -> None:
    """Sets training mode, and keeps each patched `forward`, which transformers' `train()` may replace."""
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
        advice = "To train with it, patch after calling `train()`."
        session.findings.append(Finding("patch_removed_by_train", "warning", text, advice))


def _make_plain(session: Session, dtype: torch.dtype | None) -> None:
    if sharding.fsdp_states(session.model):
        sharding.switch_off(session.model, dtype)
        session.note("data_parallelism", "FSDP2's gathering and reduction were not run.")
    for parameter in session.model.parameters():
        if id(parameter) in session.originals:
            vars(parameter).pop("main_grad", None)
    settings = [each.__dict__ for each in reach(session.roots).objects]  # layers, configs and flags
    fusing = [(each, key) for each in settings for key in _FUSIONS if each.get(key)]
    for each, key in fusing:
        each[key] = False
    if fusing:
        text = "Gradient-accumulation fusion was switched off, so its kernel was not checked."
        advice = "If you suspect it, train with `--no-gradient-accumulation-fusion` and compare the losses."
        session.findings.append(Finding("fusion_off", "warning", text, advice))


def _use_gradient_buffers(session: Session) -> None:
    """Has gradients end up in a buffer where the wrapper would put them in one, since that saves memory."""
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
            parameter.register_post_accumulate_grad_hook(gather_into_main_grad)
