"""Compares `layers=model.group_matcher` with the learning rates of the real timm, which must be on the path.

`python -m tests.optimizer.timm_peer [MODEL…]` takes by default the first model of each of timm's families.
"""

import sys
import warnings
from unittest.mock import MagicMock

import torch

import nbpkg
from tests.optimizer.models import config, setting

STUBBED = "ops ops.misc datasets transforms transforms.functional models models.feature_extraction"


def main(names):
    for name in ["torchvision", *(f"torchvision.{each}" for each in STUBBED.split())]:
        sys.modules[name] = MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (torch.nn.Module,), {}))
    import timm
    from timm.optim._param_groups import param_groups_layer_decay

    warnings.simplefilter("ignore")
    names = names or [timm.list_models(module=family)[0] for family in timm.list_modules()]
    compared, tensors, differing = 0, 0, []
    for name in names:
        with torch.device("meta"):
            model = timm.create_model(name)
        if not hasattr(model, "group_matcher"):
            print(f"{name} has no group_matcher")
            continue
        groups = param_groups_layer_decay(model, layer_decay=0.75)
        scales = {id(p): group["lr_scale"] for group in groups for p in group["params"]}
        theirs = {key: scales[id(p)] for key, p in model.named_parameters() if p.requires_grad}
        try:
            ours = setting(
                model, nbpkg.create_optimizer(model, config(layer_decay=0.75), layers=model.group_matcher)
            )
        except nbpkg.Error as error:
            ours = print(f"{name}: {error}")
        compared, tensors = compared + 1, tensors + len(theirs)
        differing += [name] * (ours != theirs)
    print(
        f"timm {timm.__version__}: {compared} models, {tensors:,} tensors. Differing: {differing or 'none'}"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
