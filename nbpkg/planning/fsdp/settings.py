"""Read the settings of MindSpeed-LLM's FSDP2 backend, from its YAML file or from the script that launches it."""

import os
import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from nbpkg.errors import Error, suggest
from nbpkg.optimizer.config_file import read_document
from nbpkg.planning.inputs.flags import UNKNOWN_ADVICE
from nbpkg.planning.inputs.launch import Launch, launch_of
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.inputs.shell.text import UNKNOWN

RECIPE_SUFFIXES = (".yaml", ".yml", ".toml")
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
SHARD, RECOMPUTE, LENGTH, DTYPE = (
    "parallel.fsdp_size",
    "parallel.recompute",
    "data.cutoff_len",
    "parallel.param_dtype",
)
MICRO_BATCH, MICRO_BATCHES = "training.per_device_train_batch_size", "training.gradient_accumulation_steps"
# The settings that a dry run follows, with MindSpeed-LLM's defaults.
MODELLED: dict[str, Any] = {
    SHARD: 1,
    RECOMPUTE: False,
    LENGTH: 2048,
    DTYPE: "bf16",
    MICRO_BATCH: 8,
    MICRO_BATCHES: 1,
    "parallel.reduce_dtype": "fp32",
    "parallel.fsdp_modules": ("model.layers.{*}", "model.embed_tokens", "lm_head"),
    "parallel.recompute_modules": ("model.layers.{*}",),
    "parallel.reshard_after_forward": True,
    "parallel.num_to_forward_prefetch": 1,
    "parallel.num_to_backward_prefetch": 1,
    "model.model_name_or_path": "",
    "model.model_id": "",
    "model.init_model_with_meta_device": False,
    "model.trust_remote_code": False,
    "data.data_manager_type": "lf",
    "data.packing": False,
    "training.stage": "sft",
    "training.optimizer": "adamw",
}
_CHOICES = {
    DTYPE: DTYPES,
    "parallel.reduce_dtype": DTYPES,
    "data.data_manager_type": ("lf", "mg"),
    "training.stage": ("pt", "sft"),
    "training.optimizer": ("adamw", "fused_adamw", "muon"),
    "training.lr_scheduler_type": ("cosine", "linear", "constant"),
    "parallel.ep_dispatcher": ("eager", "fused", "mc2"),
    "parallel.cp_type": ("ulysses", "ring", "kvallgather"),
}
_NUMBERS = re.compile(
    r"training\.((min_)?lr|weight_decay|adam_\w+|max_\w+|warmup_ratio|\w+_(steps|epochs)|seed)"
)
# These cost nothing, or only refine another setting. Any that is in none of these lists is named, unless it is off.
_FREE = re.compile(
    r"""model\.(train_from_scratch|(use_fast_)?tokenizer\w*|cache_dir|split_special_tokens|model_revision|\w+_hub_token
        |init_special_tokens|quant_(\w+_modules|converters)|\w*fsdp_low_precision_all_gather\w*)
    | data\.(template|(eval_)?dataset(_dir)?|train_on_prompt|mask_history|streaming|buffer_size|mix_strategy|split
        |interleave_probs|overwrite_cache|preprocessing_\w+|max_samples|ignore_pad_token_for_loss|val_size|append_eod
        |tool_format|default_system|enable_thinking|tokenized_path|data_shared_file_system|no_shared_storage
        |dataloader_type)
    | parallel\.((ep|ep_fsdp|hook)_modules|ep_dispatcher|cp_type|efsdp_shard_placement_fn|tp_(col|row)wise|chunk_mbs\w*)
    | training\.(output_dir|deterministic|(min_)?lr|lr_scheduler_type|weight_decay|adam_\w+|max_grad_norm|warmup_ratio
        |num_train_epochs|max_steps|disable_shuffling|seed|(save|log|logging|dataloader)_\w+|profile\w*
        |resume_from_checkpoint|calculate_per_token_loss|indexer_loss_coeff|mtp_loss_scaling_factor)
    | optimization\.(use_flash_attn|use_fused_(rmsnorm|rotary_pos_emb)|(pre|next)_tokens|gdn_chunk_size)""",
    re.VERBOSE,
)
_OFF_AT = {f"parallel.{name}_size": "1" for name in ("tp", "cp", "ep", "ep_fsdp")}
_OFF_AT["parallel.fsdp_implementation"] = "native"
_TRUE, _FALSE = ("true", "yes", "t", "y", "1"), ("false", "no", "f", "n", "0")


@dataclass
class Settings:
    """What `train_fsdp2.py` would be given. A script's flags override its YAML file."""

    given: dict[str, Any] = field(default_factory=dict)  # by `section.key`
    yaml: Path | None = None
    launch: Launch | None = None

    def __getitem__(self, name: str) -> Any:
        """Returns a modelled setting, converted as MindSpeed-LLM's parser converts it."""
        if name not in self.given:
            return MODELLED[name]
        default, value = MODELLED[name], self.given[name]
        if UNKNOWN in (text := str(value)):
            raise Error(f"--{name} depends on {text[1:]}. {UNKNOWN_ADVICE}")
        if isinstance(default, tuple):
            return tuple(map(str, value)) if isinstance(value, list) else tuple(text.split())
        if isinstance(default, bool):
            if text.lower() not in (*_TRUE, *_FALSE, ""):
                raise Error(f"`{name}` must be True or False. Got {value!r:.60}.")
            return text.lower() not in _FALSE
        if isinstance(default, int):
            least = int("prefetch" not in name)
            if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
                raise Error(f"`{name}` must be an integer, {least} or more. Got {value!r:.60}.")
            return int(text)
        return text

    def check(self) -> None:
        """Refuses the values that MindSpeed-LLM's parser would."""
        for name, value in self.given.items():
            if UNKNOWN in (text := str(value)):
                continue
            if name in _CHOICES and text not in _CHOICES[name]:
                raise Error(f"`{name}` cannot be {value!r:.60}. {suggest(text, _CHOICES[name])}")
            if _NUMBERS.fullmatch(name) and not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
                raise Error(f"`{name}` must be a number. Got {value!r:.60}.")
            if name in MODELLED and self[name] == ():
                raise Error(f"`{name}` cannot be empty.")

    @property
    def faults(self) -> list[str]:
        """Why the script that launches it would stop at once, whatever the strategy."""
        found = list(self.launch.faults) if self.launch else []
        if self.launch and "training.output_dir" not in self.given:
            found.append("training.output_dir is required")
        if str(self.given.get("data.streaming")).lower() in _TRUE and "data.max_samples" in self.given:
            found.append("data.streaming cannot go with data.max_samples")
        return found

    @property
    def logged(self) -> dict[str, Any]:
        """What a log of this run has among its arguments."""
        values = {"optimization.chunk_loss_size": None, "model.quant_recipe_name": None, **_OFF_AT}
        values |= {name: self.given[name] for name in values if name in self.given}
        values |= {name: self[name] for name in MODELLED} | {"model.model_id": self["model.model_id"] or None}
        path = Path(str(values.pop("model.model_name_or_path")))
        return values | ({"model.model_name_or_path": path.name} if path.name else {})

    @property
    def is_mindspeed(self) -> bool:
        """Whether they are in its format. Other trainers' files have no such sections, or other keys in them."""
        return self.launch is not None or any(name in MODELLED for name in self.given)

    @property
    def unmodelled(self) -> list[str]:
        """The settings that are on and not modelled, or that are unknown, as a typo is."""
        found = []
        for name, value in self.given.items():
            off = [_OFF_AT[name]] if name in _OFF_AT else [*_FALSE, "0.0", "none", "[]"]
            is_known = name in MODELLED or _FREE.fullmatch(name)
            keys = {each.partition(".")[2]: each for each in MODELLED}
            close = [] if name in _OFF_AT else get_close_matches(name.rpartition(".")[2], keys, cutoff=0.85)
            meant = [keys[key] for key in close]
            if not is_known and (meant or str(value).lower() not in off):
                shown = name if UNKNOWN in str(value) else f"{name} {value!s:.40}".strip()
                found.append(f"{shown} (a typo for {meant[0]}?)" if meant else shown)
        return found

    @property
    def options(self) -> list[str]:
        """The settings that change the cost, apart from the model's path and what a plan's rows set."""
        rows = (SHARD, RECOMPUTE, LENGTH, DTYPE, MICRO_BATCH, MICRO_BATCHES, "model.model_name_or_path")
        changed = [name for name in MODELLED if name not in rows and self[name] != MODELLED[name]]
        return [f"{name} {self[name]}" for name in changed] + self.unmodelled

    def find(self, path: str, script: Script) -> Path | None:
        """Returns a file or folder that a recipe names. It is run from a folder above it, usually."""
        places = [folder / path for folder in (*script.path.parents, Path.cwd())]
        return next(filter(os.path.exists, [*places, script.path.parent / Path(path).name]), None)


def is_recipe(script: Script) -> bool:
    """Returns whether a file is a trainer's config file, or a script that starts `train_fsdp2.py`."""
    if script.path.suffix.lower() in RECIPE_SUFFIXES:
        return True
    return "train_fsdp2" in script.code and launch_of(script).config_file is not None


def read_settings(script: Script) -> Settings:
    settings = Settings(yaml=script.path)
    if script.path.suffix.lower() not in RECIPE_SUFFIXES:
        launch = settings.launch = launch_of(script)
        if launch.config_file is None:
            raise Error("It does not start train_fsdp2.py.")
        settings.yaml = settings.find(launch.config_file, script) if launch.config_file else None
        if launch.config_file and not settings.yaml:
            raise Error(f"Its {launch.config_file} is neither beside it, nor under a folder above it.")
    document = read_document(settings.yaml) if settings.yaml else {}
    if not isinstance(document, dict):
        raise Error(f"{settings.yaml} has no sections of settings.")
    for section, keys in document.items():
        named = (
            {f"{section}.{key}": keys[key] for key in keys}
            if isinstance(keys, dict)
            else {str(section): keys}
        )
        settings.given |= {name: value for name, value in named.items() if value is not None}
    settings.given |= settings.launch.program if settings.launch else {}
    if settings.is_mindspeed:
        settings.check()
    return settings
