"""Turn a config, or MindSpeed-LLM's FSDP2 settings, into the Job that dry runs take."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from nbpkg.errors import Error, check_count, suggest
from nbpkg.planning.fsdp.job import Job
from nbpkg.planning.fsdp.settings import DTYPE, DTYPES, LENGTH, MICRO_BATCH, Settings, read_settings
from nbpkg.planning.inputs.recipe import HUB_NAME, Config, open_source
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.request import Request
from nbpkg.runtime.dtypes import dtype_name

_SEQ_LENGTH, _MAX_LAYERS = 4096, 512


@dataclass
class Recipe:
    job: Job
    settings: Settings | None = None  # only MindSpeed-LLM's
    undecided: list[str] = field(default_factory=list)  # what is not modelled
    assumptions: list[str] = field(default_factory=list)


def read_recipe(request: Request) -> Recipe:
    source = request.source
    settings = read_settings(source) if isinstance(source, Script) else None
    config = _config(request, settings)
    fields = _fields(config)
    language_model = fields["text_config"] if isinstance(fields.get("text_config"), dict) else fields
    if isinstance(layers := language_model.get("num_hidden_layers"), int) and not 0 < layers <= _MAX_LAYERS:
        raise Error(f"{config.name} has {layers:,} layers, and the limit is {_MAX_LAYERS}.")
    positions = language_model.get("max_position_embeddings") or language_model.get("n_positions")
    length = min(positions, _SEQ_LENGTH) if isinstance(positions, int) else _SEQ_LENGTH
    recipe = Recipe(Job(json.dumps(fields), length, on_ascend=request.card != "H100"))
    if settings and settings.is_mindspeed:
        if request.lora is not None or request.card == "H100":
            raise Error(
                "MindSpeed-LLM's FSDP2 backend has no LoRA, and is for Ascend cards. Plan the config."
            )
        recipe = _from_settings(recipe.job, settings, fields)
    else:
        recipe.undecided += [f"every setting in {source.name}, which is not MindSpeed-LLM's format"] * bool(
            settings
        )
        recipe.assumptions += ["transformers' code for the model, not its own"] * bool(fields.get("auto_map"))
        frozen = ", and frozen weights in the compute dtype" * bool(request.lora)
        recipe.assumptions.append(f"FSDP2 on each layer, with float32 weights, gradients and AdamW{frozen}")
        recipe.assumptions += [f"sequences of {length:,}"] * (request.seq_length is None)
    recipe.undecided += ["quantization_config"] * bool(fields.get("quantization_config"))
    if (dtype := dtype_name(request.dtype or recipe.job.dtype)) not in DTYPES.values():
        raise Error(f"FSDP2 does not train in {dtype}. {suggest(dtype, DTYPES.values())}")
    if request.lora is not None:
        check_count("lora", request.lora)
    length = int(request.seq_length or recipe.job.seq_length)
    recipe.job = replace(recipe.job, seq_length=length, dtype=dtype, lora=int(request.lora or 0))
    return recipe


def _config(request: Request, settings: Settings | None) -> Config:
    source, model = request.source, request.model
    if isinstance(source, Config):
        if model is not None:
            raise Error("It is a model's config itself, so leave out `model`.")
        return source
    if model is None and settings:
        given = {name.rpartition(".")[2]: str(value) for name, value in settings.given.items()}
        if not (named := given.get("model_name_or_path")):
            kind = "" if settings.is_mindspeed else "It is not in MindSpeed-LLM's FSDP2 format. "
            raise Error(f"{kind}It names no model. Pass `model=`: a config.json, its folder or a hub name.")
        if not (model := settings.find(named, source) or (HUB_NAME.fullmatch(named) and named)):
            raise Error(
                f"Its model, {named}, is not on this machine. Pass `model=`: a config.json or a hub name."
            )
    if not isinstance(config := open_source(model), Config):
        raise Error(f"{config.name} is not a model's config.json.")
    return config


def _fields(config: Config) -> dict[str, Any]:
    try:
        fields = json.loads(config.text)
    except ValueError as error:
        raise Error(f"{config.name} is not JSON: {error}.") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise Error(f"{config.name} is not a model's config: it has no model_type.")
    return fields


def _from_settings(job: Job, settings: Settings, config: dict[str, Any]) -> Recipe:
    # With a `model_id`, MindSpeed-LLM runs a model of its own. Only its Qwen3 has transformers' layers.
    model_id, optimizer, undecided = (
        settings["model.model_id"],
        settings["training.optimizer"],
        settings.unmodelled,
    )
    if model_id and not model_id == config["model_type"] == "qwen3":
        undecided.append(f"MindSpeed-LLM's own code for model_id {model_id}")
    elif not model_id and settings["model.trust_remote_code"] and config.get("auto_map"):
        undecided.append("the model's own code (trust_remote_code)")
    if optimizer == "muon":
        undecided.append(f"training.optimizer {optimizer}")
    saved_dtype = config.get("dtype") or config.get("torch_dtype")
    keeps_dtype = (
        model_id and settings["model.init_model_with_meta_device"] and saved_dtype in DTYPES.values()
    )
    job = replace(
        job,
        seq_length=settings[LENGTH],
        dtype=DTYPES[settings[DTYPE]],
        reduce_dtype=DTYPES[settings["parallel.reduce_dtype"]],
        weights_dtype=str(saved_dtype) if keeps_dtype else "float32",
        fsdp_modules=settings["parallel.fsdp_modules"],
        recompute_modules=settings["parallel.recompute_modules"],
        reshard_after_forward=settings["parallel.reshard_after_forward"],
        forward_prefetch=settings["parallel.num_to_forward_prefetch"],
        backward_prefetch=settings["parallel.num_to_backward_prefetch"],
        padded=settings["data.data_manager_type"] == "lf" and not settings["data.packing"],
        own_loss=settings["training.stage"] != "pt",
        kv_cache=True,
        fused_optimizer=optimizer == "fused_adamw",
    )
    assumptions = list(settings.launch.assumptions) if settings.launch else []
    if defaults := [
        f"{name} {settings[name]}" for name in (LENGTH, MICRO_BATCH) if name not in settings.given
    ]:
        assumptions.append(f"MindSpeed-LLM's default {' and '.join(defaults)}, unless a script overrides it")
    if job.padded:
        assumptions.append(f"every sample has the full {job.seq_length:,} tokens")
    return Recipe(job, settings, undecided, assumptions)
