"""Warnings about keys that look like an optimizer's or a schedule's setting, and that nothing applies."""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

# Each is matched against whole words of a key in snake case.
OPTIMIZER_WORDS = (
    r"opt|optim\w*|adam\w*|sgd|lrs?|blr|learning_rates?|llrd|wd|l2|decay|betas?\d?|eps|epsilon|momentum|"
    r"nesterov|amsgrad|dampening|maximize|foreach|fused|capturable|differentiable|rho|param\w*_(groups?|cfg)|"
    r"clip_\w*(grad\w*|norm|value)|grad\w*_(clip\w*|norm)|max_norm|freeze|frozen|filter_bias|"
    r"clip_mode|caution|ada(factor|grad|delta)|bias_correction|(min|max)_coeff|trust_\w*(ratio|coef\w*|clip)|"
    r"custom_keys|bypass_duplicate|^layers$"
)
SCHEDULE_WORDS = (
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


def _has(words: str, key: str) -> bool:
    return bool(re.search(rf"(^|_)({words})(_|$)", key))


def _keys(section: Mapping[Any, Any], prefix: str, levels: int) -> Iterator[tuple[str, str]]:
    """Yields the path of each key that is set, and its name in snake case."""
    for key, value in section.items():
        plain = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(key)).lower()
        if value is None or (_has(_UNRELATED_WORDS, plain) and not _has(_RELATED_EXCEPTIONS, plain)):
            continue
        yield f"{prefix}{key}", plain
        if isinstance(value, Mapping) and levels > 1:
            yield from _keys(value, f"{prefix}{key}.", levels - 1)


def warn_of_unknown_keys(
    document: Mapping[str, Any], words: str, own: Collection[str], known: Collection[str]
) -> None:
    """Warns of keys in or beside `training` that have one of `words` or resemble one of `own`."""
    found = []
    for path, plain in [*_keys(document["training"], "training.", 3), *_keys(document, "", 1)]:
        if path.startswith("training.") and path.removeprefix("training.") in known:
            continue
        near = get_close_matches(plain, own, 1, 0.8) if len(plain) > 4 else []
        if near:
            found.append(f"`{path}` (did you mean `training.{near[0]}`?)")
        elif _has(words, plain):
            found.append(f"`{path}`")
    if found:
        warnings.warn(
            f"Not applied: {', '.join(found)}. Only these keys of `training` are read here: {', '.join(own)}. "
            "If your own code applies the others, move them to a section of their own.",
            stacklevel=3,
        )
