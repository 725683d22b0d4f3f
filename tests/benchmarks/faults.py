"""Plants faults in each kind of module and operator of tiny models, and counts those that the checks miss.

A module's fault is a changed `forward`. For plain `precision` it is absent in float64, as a device's would be.
An operator's fault is in the calls with one set of shapes and dtypes, so the float64 reference does not share it.
Views and copies get none, since the checks themselves need them. A kind is a class or an operator, and counts
again where it meets zeros, as in LoRA at step 0. Each kind gets a wrong value, a wrong gradient,
a wrong later call and a wrong buffer, as far as it has them. The seed picks the instance, the fault, the check
and the dtype. `--all` takes every fault, check and dtype, and about ten times as long.

A plain step with random weights says whether a fault is harmless: it changes no loss, gradient or buffer,
or is smaller than a rounding. The right place is the first failure's module, or for `sweep_model` its operator.
"""

import argparse
import copy
import functools
import gc
import random
import re
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext
from typing import NamedTuple

import pandas as pd
import peft
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import nbpkg

CHECKS = ("precision", "reference", "recording", "sweep_model")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
TEXT = {"seq_length": 8, "vocab_size": 40}
WIDTHS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"num_key_value_heads": 1, "moe_intermediate_size": 8, "mlp_only_layers": []}
EXAMPLES = {
    "llama": TEXT | WIDTHS,
    "qwen3-moe": TEXT | WIDTHS | EXPERTS,
    "gpt2": TEXT | {"n_embd": 16, "n_layer": 1, "n_head": 2, "attn_pdrop": 0.0},
    "bert": TEXT | WIDTHS,
    "t5": TEXT | {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0},
    "vit": WIDTHS | {"image_size": 16},
    "hiera": {"micro_batch": 2, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "num_query_pool": 1},
}
MODELS = (*EXAMPLES, "lora", "dit", "resnet")
NOT_COMPUTED = ("clone", "copy", "_like", "new_", "_unsafe_view", "as_strided_")
FACTORS = {"scaled": 1.1, "later-call": 1.1, "negated-gradient": -1, "missing-gradient": 0, "zeros": 0}
GROUPS = {"zeros": "scaled", "unchanged": "scaled", "missing-gradient": "negated-gradient"}
OUTCOMES = ["right place", "wrong place", "inconclusive", "passed", "error", "not reached"]


class DiT(nn.Module):
    """One block of a diffusion transformer, whose modulation and head start at zero (adaLN-Zero)."""

    def __init__(self):
        super().__init__()
        self.patches, self.steps, self.head = nn.Linear(12, 16), nn.Embedding(10, 16), nn.Linear(16, 12)
        self.norm = nn.LayerNorm(16, elementwise_affine=False)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(16, 24), nn.GELU("tanh"), nn.Linear(24, 16))
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(16, 6 * 16))
        for weight in [*self.modulation.parameters(), *self.head.parameters()]:
            nn.init.zeros_(weight)

    def forward(self, noisy, step, noise):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(self.steps(step)).chunk(6, -1)
        x = self.patches(noisy)
        normed = self.norm(x) * (1 + scale) + shift
        x = x + gate * self.attention(normed, normed, normed, need_weights=False)[0]
        x = x + mlp_gate * self.mlp(self.norm(x) * (1 + mlp_scale) + mlp_shift)
        return {"loss": nn.functional.mse_loss(self.head(x), noise)}


@functools.cache
def built(name):
    torch.manual_seed(0)
    if name == "dit":
        noisy, noise = torch.randn(2, 4, 6, 12)
        return DiT(), {"noisy": noisy, "step": torch.randint(10, (4, 1)), "noise": noise}
    if name == "resnet":
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[16], depths=[1], num_labels=10)
        inputs = {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.arange(4)}
        return transformers.ResNetForImageClassification(config), inputs
    if name == "lora":
        model, inputs = copy.deepcopy(built("llama"))
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["v_proj"])), inputs
    model, inputs = nbpkg.example(name, **EXAMPLES[name])
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model, inputs


def floats(tree):
    return [each for each in tree_leaves(tree) if torch.is_tensor(each) and each.is_floating_point()]


def map_floats(function, tree):
    return tree_map(lambda each: function(each) if floats(each) else each, tree)


def signature(operator, args):
    return operator, *((each.shape, each.dtype) for each in tree_leaves(args) if torch.is_tensor(each))


def like(output, args):
    """Returns the first argument that could be returned in place of `output`, if any."""
    return next((x for x in floats(args) if (x.shape, x.dtype) == (output.shape, output.dtype)), None)


class Site:
    """A module, whose `place` is its path, or an operator, whose `place` is its signature."""

    def __init__(self, model, place, kind, backward=False):
        self.model, self.place, self.kind, self.backward, self.calls = model, place, kind, backward, 0
        self.modules, self.operators = set(), set()  # where a check may put the blame
        self.faults, self.zeros = set(), set()  # what can be planted here, and what is all zeros

    def __str__(self):
        return self.kind + "-backward" * self.backward + "".join(sorted(self.zeros))

    def called(self, args, output):
        self.calls += 1
        self.faults |= {"missing-gradient", "negated-gradient"} if self.backward else {"zeros"}
        self.faults |= {"scaled", "later-call"} if self.calls > 1 else {"scaled"}
        if like(output, args) is not None:
            self.faults.add("unchanged")
        if self.calls == 1 and not all(each.any() for each in [output, *floats(args)]):
            self.zeros.add("-zero-value")


class Survey(TorchDispatchMode):
    """Lists the sites of one step."""

    def __init__(self, name, model):
        super().__init__()
        self.name, self.sites, self.stack, self.nodes = name, {}, [], {}
        for path, module in model.named_modules():
            label = path or type(model).__name__
            module.register_forward_pre_hook(lambda *_, label=label: self.stack.append(label))
            module.register_forward_hook(functools.partial(self.leave, path), with_kwargs=True)

    def leave(self, path, module, args, kwargs, output):
        stack, self.stack = self.stack, []  # so that the operators below are not listed
        site = self.sites.setdefault(path, Site(self.name, path, type(module).__name__))
        site.modules.add(stack.pop())
        output = floats(output)[0]
        site.called((args, kwargs), output)
        if floats(list(module.buffers(recurse=False))):
            site.faults.add("buffer")
        if output.requires_grad:
            site.faults |= {"missing-gradient", "negated-gradient"}
            output.register_hook(lambda g: None if g is None or g.any() else site.zeros.add("-zero-gradient"))
        self.stack = stack

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output, node, name = func(*args, **kwargs or {}), torch._C._current_autograd_node(), str(func)
        stack, forward = self.nodes.get(node._sequence_nr(), ([], "")) if node else (self.stack[:], name)
        if not node:
            self.nodes.setdefault(torch.autograd._get_sequence_nr() - 1, (stack, name))
        computes = floats(output) and floats(args) and not any(part in name for part in NOT_COMPUTED)
        if stack and computes and not func.is_view:
            key = signature(func, args)
            site = self.sites.setdefault(key, Site(self.name, key, name, backward=bool(node)))
            site.called(args, floats(output)[0])
            sums_gradients = node and name == "aten.add.Tensor"  # for a tensor that a caller may have shared
            site.modules.update(stack if sums_gradients else stack[-1:])
            site.operators |= {name, "scaled_dot_product_attention" if "attention" in forward else forward}
            if name == "aten.native_batch_norm.default":
                site.faults.add("buffer")
        return output


class Negated(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Fault(TorchDispatchMode):
    """One fault. `size` is the largest relative change that it has made, and None until it is reached."""

    _should_skip_dynamo = classmethod(lambda cls: False)  # faster, and nothing here is compiled

    def __init__(self, site, name):
        super().__init__()
        self.site, self.name, self.first, self.size = site, name, None, None

    def spoil(self, output, args, buffers):
        self.size = self.size or 0.0
        if self.name == "buffer":
            self.size = 0.1
            for buffer in floats(buffers):
                buffer.data.mul_(1.1)
            return output
        if self.name == "later-call":  # right only on the operands that it saw first
            operands = [each.detach().clone() for each in tree_leaves(args) if torch.is_tensor(each)]
            self.first = self.first or operands
            if all(map(torch.equal, self.first, operands)):
                return output
        return map_floats(lambda each: self.wrong(each, args), output)

    def wrong(self, right, args):
        if self.name.endswith("gradient") and not self.site.backward:
            self.size = 1.0
            return Negated.apply(right) if self.name == "negated-gradient" else right.detach()
        if self.name == "unchanged":
            wrong = right if like(right, args) is None else like(right, args)
        else:
            wrong = right * FACTORS[self.name]
        change = (wrong.double() - right.double()).norm() / right.double().norm()
        self.size = max(self.size, change.nan_to_num(0).item())
        return wrong

    def plant(self, model, in_float64=True):
        """Returns the context in which `model` has the fault."""
        if isinstance(self.site.place, tuple):
            return self
        module = model.get_submodule(self.site.place)
        healthy = type(module)

        @functools.wraps(healthy.forward)
        def forward(module, *args, **kwargs):
            output = healthy.forward(module, *args, **kwargs)
            if floats(output)[0].dtype == torch.float64 and not in_float64:
                return output
            return self.spoil(output, (args, kwargs), list(module.buffers(recurse=False)))

        module.__class__ = type(healthy.__name__, (healthy,), {"forward": forward})
        return nullcontext()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not self.site.place[0] or signature(func, args) != self.site.place:
            return func(*args, **kwargs or {})
        before = map_floats(torch.clone, args)
        output = func(*args, **kwargs or {})
        results = floats(output) if self.site.backward else floats(output)[:1]
        for right, wrong in zip(results, self.spoil(results, before, args[3:5]), strict=True):
            right.copy_(wrong)
        return output


def step(model, inputs, dtype):
    """Returns the loss, the gradients and the buffers after a plain step."""
    loss = model(**map_floats(lambda each: each.to(DTYPES[dtype]), inputs))["loss"]
    if loss.requires_grad:
        loss.backward()
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    return [loss, *gradients, *model.buffers()]


@functools.cache
def with_random_weights(name, dtype):
    model, generator = copy.deepcopy(built(name)[0]).train(), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return model.to(DTYPES[dtype]), step(copy.deepcopy(model), built(name)[1], dtype)


class Case(NamedTuple):
    check: str
    dtype: str
    model: str
    site: Site | None = None
    fault: str = "healthy"

    def __str__(self):
        return f"{self.check}/{self.dtype}/{self.model}/{self.site or 'twin'}/{self.fault}"


def is_harmless(case):
    model, healthy = with_random_weights(case.model, case.dtype)
    model, fault = copy.deepcopy(model), Fault(case.site, case.fault)
    with fault.plant(model):
        faulty = step(model, built(case.model)[1], case.dtype)
    return all(map(torch.equal, faulty, healthy)) or fault.size < torch.finfo(DTYPES[case.dtype]).eps


@functools.cache
def cases(seed, models):
    """Returns each fault in each kind of site, for each check and dtype, and the healthy models."""
    found = []
    for dtype in DTYPES:
        kinds = defaultdict(list)
        for name in models:
            model = copy.deepcopy(built(name)[0]).train().to(DTYPES[dtype])
            with Survey(name, model) as survey:
                step(model, built(name)[1], dtype)
            for site in survey.sites.values():
                for fault in sorted(site.faults):
                    kinds[str(site), fault].append(site)
            found += [Case(check, dtype, name) for check in CHECKS]
        for key, sites in kinds.items():
            site = random.Random(f"{seed} {key}").choice(sites)
            checks = ("precision", "recording", "sweep_model" if site.operators else "reference")
            found += [Case(check, dtype, site.model, site, key[1]) for check in checks]
    return found


def select(seed, filters=(), everything=False, models=MODELS):
    chosen = [case for case in cases(seed, models) if all(re.search(each, str(case)) for each in filters)]
    chosen.sort(key=lambda case: random.Random(f"{seed} {case}").random())  # a new kind moves no other
    groups = {(str(x.site), GROUPS.get(x.fault, x.fault)) if x.site else x: x for x in chosen}
    return chosen if everything else list(groups.values())


@functools.cache
def recording(name, dtype, folder):
    return nbpkg.record(*built(name), f"{folder}/{name}-{dtype}.safetensors", device="cpu", dtype=dtype)


def run(case, folder):
    """Returns the outcome, and the verdict's headline."""
    healthy, inputs = built(case.model)
    model, fault = copy.deepcopy(healthy), Fault(case.site, case.fault)
    if case.site and is_harmless(case):
        return "harmless", ""
    check, options = nbpkg.precision, {}
    if case.check == "sweep_model":
        check, options = nbpkg.sweep_model, {"progress": False}
    elif case.check == "reference":
        options = {"reference": copy.deepcopy(healthy)}
    elif case.check == "recording":  # a healthy model would repeat a recording in its own dtype bit for bit
        options = {"reference": recording(case.model, case.dtype if case.site else "float32", folder)}
    try:
        with fault.plant(model, in_float64=case.check != "precision") if case.site else nullcontext():
            result = check(model, inputs, device="cpu", dtype=case.dtype, **options)
    except Exception as error:
        return "error" if case.site else "false alarm", repr(error)
    status, headline = result.verdict.status, result.verdict.headline
    if not case.site:
        return "healthy" if result.ok else "false alarm", headline
    if fault.size is None:
        return "not reached", headline
    if status != "fail":
        return "passed" if result.ok else "inconclusive", headline
    if case.check == "sweep_model":
        right = any(name in each for each in result.failures.operator[:1] for name in case.site.operators)
    else:
        right = result.first_failure is not None and result.first_failure.module in case.site.modules
    return "right place" if right else "wrong place", headline


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="regular expressions for check/dtype/model/kind/fault")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sample", type=int, help="stop after this many cases")
    parser.add_argument("--all", action="store_true")
    options, start, rows = parser.parse_args(), time.process_time(), []
    chosen = select(options.seed, options.filters, options.all)
    gc.freeze()  # the collector would spend its time on what the imports left
    with tempfile.TemporaryDirectory() as folder:
        for case in chosen[: options.sample]:
            outcome, headline = run(case, folder)
            rows.append({"check": case.check, "dtype": case.dtype, "outcome": outcome})
            if outcome not in ("right place", "harmless", "healthy"):
                place = sorted(case.site.modules) if case.site else ""
                print(f"{outcome}: {case} {place}\n    {headline}", flush=True)
    rows = pd.DataFrame(rows)
    counts = pd.crosstab([rows.check, rows.dtype], rows.outcome, margins=True)
    counts = counts.reindex(columns=[*OUTCOMES, "harmless", "healthy", "false alarm"], fill_value=0)
    counts.insert(0, "planted", counts[OUTCOMES].sum(axis=1))
    counts.insert(2, "%", (100 * counts["right place"] / counts.planted).round(1))
    print(f"{counts.to_string()}\n{time.process_time() - start:.0f} CPU-seconds")


if __name__ == "__main__":
    main()
