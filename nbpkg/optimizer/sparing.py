"""Which parameters `no_weight_decay: true` spares."""

import re
from fnmatch import fnmatchcase

from torch import nn

# What timm's models list, or hold as vectors, by the names that other libraries give it.
_USUALLY_SPARED = re.compile(
    r"(^|\.)(\w+_tokens?|class_embedding|relative_position_bias_table|rel_pos_[hw]|layer_scale\w*|grn\.weight|"
    r"(\w+_)?pos(ition|itional)?_emb\w*(\.weight)?|wpe\.weight)$"
)


def spared(model: nn.Module, norms: set[int]) -> set[int]:
    """Returns the ids of norms, biases, other vectors, and what a module's `no_weight_decay()` lists.

    Where no module gives such a list, tokens and position embeddings are found by their names.
    """
    found, has_a_list = set(norms), set()
    for module in model.modules():
        if callable(list_of := getattr(module, "no_weight_decay", None)):
            listed = set(list_of())
            patterns = [each for each in listed if re.search(r"[*?\[]", each)]
            for name, parameter in module.named_parameters():
                has_a_list.add(id(parameter))
                parts = name.split(".")
                holders = {".".join(parts[: end + 1]) for end in range(len(parts))}
                if holders & listed or any(fnmatchcase(name, pattern) for pattern in patterns):
                    found.add(id(parameter))
    for name, parameter in model.named_parameters():
        by_name = id(parameter) not in has_a_list and _USUALLY_SPARED.search(name)
        if parameter.ndim < 2 or name.endswith(".bias") or by_name:
            found.add(id(parameter))
    return found
