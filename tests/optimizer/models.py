import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.multihead_attn = nn.LayerNorm(4), nn.Linear(4, 4)


class Classifier(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.pos_embed, self.cls_token = nn.Parameter(torch.ones(1, 3, 4)), nn.Parameter(torch.ones(1, 1, 4))
        self.patch_embed = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.norm, self.encoder_norm, self.head = nn.LayerNorm(4), nn.LayerNorm(4), nn.Linear(4, 2)

    def no_weight_decay(self):
        return {"pos_embed"}


def config(**changes):
    training = {"optimizer": "AdamW", "learning_rate": 1.0, "layer_decay": 0.5, "weight_decay": 0.05}
    training |= {
        "betas": [0.9, 0.99],
        "lr_scheduler": "cosine",
        "epochs": 11,
        "warmup_epochs": 1,
        "min_lr": 0.1,
    }
    return {"training": {key: value for key, value in (training | changes).items() if value is not None}}


def setting(model, optimizer, key="lr"):
    """By parameter name, having checked that each trainable one is in exactly one group."""
    pairs = [(id(p), group[key]) for group in optimizer.param_groups for p in group["params"]]
    assert sorted(key for key, _ in pairs) == sorted(id(p) for p in model.parameters() if p.requires_grad)
    return {name: dict(pairs)[id(p)] for name, p in model.named_parameters() if p.requires_grad}
