"""The `training` section of a config: its keys, their ranges, and warnings about keys that have no effect."""

import math
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from nbpkg.errors import Error, suggest
from nbpkg.optimizer.config_file import read_document
from nbpkg.optimizer.curves import SHAPES
from nbpkg.runtime.files import PathLike

Config = Mapping[str, Any] | PathLike
Settings = dict[str, Any]  # the keys that a config sets, validated. docs/optimizer.md says what each means
Reader = Callable[[str, Any], Any]


class ConfigError(Error, ValueError):
    """A config's key is missing, misplaced or out of range."""


class Key(NamedTuple):
    """How a key's value is parsed, and a value to show when it is missing. One with no example is optional."""

    read: Reader
    example: str = ""


def _number(expected: str, fits: Callable[[float], bool]) -> Reader:
    def read(key: str, value: Any) -> float:
        try:
            number = int(value) if str(value).strip().isdecimal() else float(value)
            if not isinstance(value, bool) and math.isfinite(number) and fits(number):
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise ConfigError(f"`{key}` is {value!r:.60}. It must be a number {expected}.")

    return read


def _one_of(kind: str, names: Iterable[str]) -> Reader:
    def read(key: str, value: Any) -> str:
        name = unicodedata.normalize("NFKC", str(value)).strip().lower().replace("-", "_")
        if name not in names:
            raise ConfigError(f"Unsupported {kind}: {value!s:.60} (in `{key}`). {suggest(name, names)}")
        return name

    return read


def _betas(key: str, value: Any) -> list[float]:
    if isinstance(value, str):
        value = re.findall(r"[^\s,()\[\]]+", unicodedata.normalize("NFKC", value))
    if not isinstance(value, Sequence) or len(value) != 2:
        raise ConfigError(f"`{key}` is {value!r:.60}. It must be two numbers, as in [0.9, 0.999].")
    return [float(_FRACTION(key, each)) for each in value]


def _boolean(key: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ConfigError(f"`{key}` is {value!r:.60}. It must be true or false.")


_POSITIVE = _number("above 0", lambda x: x > 0)
_NOT_NEGATIVE = _number("of 0 or more", lambda x: x >= 0)
_FRACTION = _number("from 0 up to, but not including, 1", lambda x: 0 <= x < 1)
_OPTIMIZER: dict[str, Key] = {
    "optimizer": Key(_one_of("optimizer", ["adamw", "sgd"]), "adamw"),
    "learning_rate": Key(_POSITIVE, "1e-4"),
    "weight_decay": Key(_NOT_NEGATIVE, "0.05"),
    "betas": Key(_betas, "[0.9, 0.999]"),
    "eps": Key(_NOT_NEGATIVE),
    "amsgrad": Key(_boolean),
    "momentum": Key(_FRACTION),
    "nesterov": Key(_boolean),
    "head_lr": Key(_NOT_NEGATIVE),
    "layer_decay": Key(_number("above 0 and at most 1", lambda x: 0 < x <= 1)),
    "no_weight_decay": Key(_boolean),
    "mae_assignment": Key(_boolean),
    "fused": Key(_boolean),
    "include_frozen": Key(_boolean),
}
_SCHEDULE: dict[str, Key] = {
    "lr_scheduler": Key(_one_of("scheduler", SHAPES), "cosine"),
    "learning_rate": _OPTIMIZER["learning_rate"],
    "max_steps": Key(
        _number("of steps: an integer above 0, or -1", lambda x: x % 1 == 0 and (x > 0 or x == -1))
    ),
    "warmup_steps": Key(_number("of steps: an integer, 0 or more", lambda x: x >= 0 and x % 1 == 0)),
    "warmup_ratio": Key(_number("from 0 to 1", lambda x: 0 <= x <= 1)),
    "epochs": Key(_POSITIVE, "100"),
    "warmup_epochs": Key(_NOT_NEGATIVE, "5"),
    "min_lr": Key(_NOT_NEGATIVE, "1e-6"),
    "accum_iter": Key(_number("of batches: an integer above 0", lambda x: x >= 1 and x % 1 == 0)),
}
_KNOWN = {*_OPTIMIZER, *_SCHEDULE}
# A key that resembles one of these may be the user's own, so it gets a warning and not an error.
_WARN_ONLY = {"eps", "amsgrad", "nesterov", "include_frozen", "max_steps", "warmup_steps", "warmup_ratio"}
_IN_STEPS = {"epochs": "max_steps", "warmup_epochs": "warmup_steps"}
_ALIASES = {
    "learning_rate": "lr base_lr",
    "weight_decay": "wd",
    "head_lr": "lr_head head_learning_rate",
    "layer_decay": "layer_decay_rate layer_lr_decay lr_layer_decay layerwise_decay layer_wise_lr_decay llrd",
    "lr_scheduler": "scheduler sched lr_scheduler_type",
    "epochs": "num_epochs max_epochs num_train_epochs",
}
# An unknown key gets a warning if, in snake case, it has one of these as a whole word.
_OPTIMIZER_WORDS = (
    r"opt|optim\w*|adam\w*|sgd|lrs?|blr|learning_rates?|llrd|wd|l2|decay|betas?\d?|eps|epsilon|momentum|"
    r"nesterov|amsgrad|dampening|maximize|foreach|fused|capturable|differentiable|rho|param\w*_(groups?|cfg)|"
    r"clip_\w*(grad\w*|norm|value)|grad\w*_(clip\w*|norm)|max_norm|freeze|frozen|filter_bias|"
    r"clip_mode|caution|ada(factor|grad|delta)|bias_correction|(min|max)_coeff|trust_\w*(ratio|coef\w*|clip)|"
    r"custom_keys|bypass_duplicate|^layers$"
)
_SCHEDULE_WORDS = (
    r"sched\w*|warm\w*|cooldown|anneal\w*|cosine|cycles?|restarts?|milestones?|gamma|power|patience|plateau|"
    r"step_size|t_(max|mult|0|initial)|eta_min|pct_start|div_factor|accum\w*|update_freq|lr_policy|"
    r"(min|end|final)_(lr|learning_rate)|lr_(min|end)|decay_(style|rate)|epochs?|^(steps|iters|iterations)|"
    r"(max|total|num|n|train|training|decay|stable)_(steps?|iters?|iterations|updates?)|train_samples|"
    r"(start|end)_factor|min_ratio|^train_cfg"
)
_UNRELATED_WORDS = (
    r"bn|(batch|layer|rms)_?norm|norm_eps\w*|ema|loss|focal|label|eval|val|test|save|log|logging|early|"
    r"amp|opt_level|noise"
)
_RELATED_EXCEPTIONS = r"lr_noise|filter_bias|clip_val"


def load_config(path: PathLike) -> dict[str, Any]:
    """Reads a config, and checks our keys in its `training` section.

    Args:
        path: A YAML, JSON or TOML file. docs/optimizer.md lists the keys.

    Returns:
        The whole document, with our keys in their plain form. Other keys and sections are kept as they are.

    Example:
        >>> training = nbpkg.load_config("data/finetune.yaml")["training"]
        >>> training["optimizer"], training["learning_rate"]
        ('adamw', 0.002)
    """
    document = _with_section(read_document(path))
    scheduled = "lr_scheduler" in document["training"]
    keys = dict(_OPTIMIZER)
    for name, key in _SCHEDULE.items():
        keys.setdefault(name, key if scheduled else Key(key.read))
    return {**document, "training": {**document["training"], **_validated(document, keys)}}


def _with_section(document: Any) -> dict[str, Any]:
    if not isinstance(document, Mapping):
        raise ConfigError(
            f"A config must map keys to values, with ours under `training`. Got {document!r:.60}."
        )
    if "training" not in document and "learning_rate" in document:
        return {"training": document}
    if not isinstance(document.get("training"), Mapping):
        advice = "Indent its keys under it." if "training" in document else ""
        if near := _misspelling_of("training", document):
            advice = f"Rename `{near}` to `training`."
        raise ConfigError(f"The config has no `training` section. {advice}".strip())
    return dict(document)


def _misspelling_of(key: str, given: Iterable[Any]) -> str | None:
    others = {
        str(name).lower().replace("-", "_"): str(name) for name in given if name != key and name not in _KNOWN
    }
    aliases = [name for name in _ALIASES.get(key, "").split() if name in others]
    found = get_close_matches(key, others, 1, 0.85) + aliases
    return others[found[0]] if found else None


def optimizer_settings(config: Config) -> Settings:
    document = _as_document(config)
    values = _validated(document, _OPTIMIZER | {"min_lr": Key(_NOT_NEGATIVE)})
    _warn_of_unknown_keys(document, _OPTIMIZER_WORDS, _OPTIMIZER)
    return values


def schedule_settings(config: Config) -> Settings:
    document = _as_document(config)
    values = _validated(document, _SCHEDULE)
    _warn_of_unknown_keys(document, _SCHEDULE_WORDS, _SCHEDULE)
    return values


def _as_document(config: Config) -> dict[str, Any]:
    return _with_section(read_document(config) if isinstance(config, str | os.PathLike) else config)


def _is_unnecessary(key: str, found: dict[str, Any]) -> bool:
    """Returns whether the keys found so far make this one unnecessary."""
    return {
        "betas": found.get("optimizer") == "sgd",
        "min_lr": found.get("lr_scheduler") == "constant",
        "epochs": found.get("max_steps", -1) > 0,
        "warmup_epochs": "warmup_steps" in found or "warmup_ratio" in found,
    }.get(key, False)


def _validated(document: dict[str, Any], keys: dict[str, Key]) -> Settings:
    """Returns the validated values of those `keys` that the document sets."""
    section = document["training"]
    found: dict[str, Any] = {}
    for key, (read, example) in keys.items():
        needed = example and not _is_unnecessary(key, found)
        if section.get(key) is not None:
            found[key] = read(key, section[key])
        elif key not in _WARN_ONLY and (near := _misspelling_of(key, section)):
            raise ConfigError(f"`training` has `{near}` but no `{key}`. Rename it to `{key}`.")
        elif key in document and (needed or key in ("layer_decay", "head_lr")):
            raise ConfigError(f"`{key}` is outside the `training` section. Indent it under `training`.")
        elif needed:
            other = f", or give `{_IN_STEPS[key]}`" if key in _IN_STEPS else ""
            raise ConfigError(f"`training` is missing `{key}`. Add it, as in `{key}: {example}`{other}.")
    in_steps = _is_unnecessary("epochs", found)
    length = ("warmup_steps", "max_steps") if in_steps else ("warmup_epochs", "epochs")
    for low, high in [("min_lr", "learning_rate"), length]:
        if found.get(low, 0) > found.get(high, math.inf):
            raise ConfigError(
                f"`{low}` is {found[low]:g}. It must be at most `{high}`, which is {found[high]:g}."
            )
    return found


def _has_word(words: str, key: str) -> bool:
    return bool(re.search(rf"(^|_)({words})(_|$)", key))


def _keys_in(section: Mapping[Any, Any], prefix: str, levels: int) -> Iterator[tuple[str, str]]:
    """Yields the path of each key that is set, and its name in snake case."""
    for key, value in section.items():
        plain = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(key)).lower()
        is_unrelated = _has_word(_UNRELATED_WORDS, plain) and not _has_word(_RELATED_EXCEPTIONS, plain)
        if value is None or is_unrelated:
            continue
        yield f"{prefix}{key}", plain
        if isinstance(value, Mapping) and levels > 1:
            yield from _keys_in(value, f"{prefix}{key}.", levels - 1)


def _warn_of_unknown_keys(document: Mapping[str, Any], words: str, own: Collection[str]) -> None:
    """Warns of keys in or beside `training` that have one of `words` or resemble one of `own`."""
    found = []
    for path, plain in [*_keys_in(document["training"], "training.", 3), *_keys_in(document, "", 1)]:
        if path.startswith("training.") and path.removeprefix("training.") in _KNOWN:
            continue
        near = get_close_matches(plain, own, 1, 0.8) if len(plain) > 4 else []
        if near:
            found.append(f"`{path}` (did you mean `training.{near[0]}`?)")
        elif _has_word(words, plain):
            found.append(f"`{path}`")
    if found:
        warnings.warn(
            f"Not applied: {', '.join(found)}. Only these keys of `training` are read here: {', '.join(own)}. "
            "If your own code applies the others, move them to a section of their own.",
            stacklevel=4,
        )
