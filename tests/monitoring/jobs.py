"""Small training jobs, whose options plant a fault or change only the rounding."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional

import nbpkg

VOCABULARY, WIDTH = 48, 32


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.fused, self.window = fused, None

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (2, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        mask = mask.triu(-self.window) if self.window else mask
        if self.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        else:
            mixed = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, fused, dropout):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention(fused)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.dropout(self.mlp(x))


class Language(nn.Module):
    def __init__(self, fused=False, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer(fused, dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

    @staticmethod
    def batch(step, length=12):
        """Each token is the last plus a stride. Step 23 has the only long batch."""
        generator = torch.Generator().manual_seed(step)
        start, stride = (torch.randint(high, (8, 1), generator=generator) for high in (VOCABULARY, 3))
        tokens = (start + (1 + stride) * torch.arange(49 if step == 23 else length + 1)) % VOCABULARY
        return tokens[:, :-1], tokens[:, 1:]


class Vision(nn.Sequential):
    def __init__(self):
        blocks = [[nn.Conv2d(width, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True)] for width in (3, 8)]
        super().__init__(*blocks[0], nn.MaxPool2d(2), *blocks[1], nn.Flatten(), nn.Linear(128, 4))

    @staticmethod
    def batch(step):
        images = torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(step))
        return images, images[:, :, :4, :4].mean((2, 3)).argmax(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])

    @staticmethod
    def batch(step):
        return Language.batch(step, 32)


class Experts(Language):
    """Sends each token to two of four experts."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(False, 0.0)])
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, tokens):
        x = self.layers[0](self.embedding(tokens))
        weights, chosen = self.router(x).softmax(-1).topk(2)
        mixed = x.clone()
        for number, expert in enumerate(self.experts):
            where = torch.where(chosen == number)
            mixed[where[:2]] += expert(x[where[:2]]) * weights[where][:, None]
        return self.head(mixed)


def train(
    folder,
    steps=30,
    kind=Language,
    *,
    seed=0,
    model_options=None,
    optimizer=torch.optim.AdamW,
    settings=None,
    clip=1.0,
    schedule=lambda step: min(1, (step + 1) / 5),
    data=lambda step: step,
    autocast=None,
    dtype=torch.float32,
    device="cpu",
    micro_batches=1,
    shuffle_rows=False,
    loss_divisor=None,
    scaler=None,
    prepare=lambda model: None,
    each_step=lambda step, model, batch: None,
    after_backward=lambda step, model, batch: None,
    **watching,
):
    """Trains under `nbpkg.watch`, or with no folder unwatched, and returns the losses and the model."""
    torch.manual_seed(seed)
    model = kind(**model_options or {}).to(device, dtype)
    prepare(model)
    optimizer = optimizer(model.parameters(), **{"lr": 2e-3} | (settings or {}))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    scaler, losses = scaler or torch.amp.GradScaler(device, enabled=False), []
    with nbpkg.watch(folder, **watching) if folder else nullcontext():
        for step in range(steps):
            batch = [each.flip(0) if shuffle_rows else each for each in kind.batch(data(step))]
            each_step(step, model, batch)
            optimizer.zero_grad()
            losses.append(0)
            for x, y in zip(*(each.to(device).chunk(micro_batches) for each in batch), strict=True):
                with torch.autocast(device, autocast, enabled=bool(autocast)):
                    logits = model(x.to(dtype) if x.is_floating_point() else x)
                loss = functional.cross_entropy(logits.float().flatten(0, -2), y.flatten())
                scaler.scale(loss / (loss_divisor or micro_batches)).backward()
                losses[-1] += loss.item() / micro_batches
            after_backward(step, model, batch)
            scaler.unscale_(optimizer)
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
    return losses, model


def at(when, change):
    """Returns an `each_step` that calls `change(model, batch)` at one step."""
    return lambda step, model, batch: change(model, batch) if step == when else None


def codes(result, *levels):
    return {
        each.code for each in result.verdict.findings if each.level in (levels or ["fail", "inconclusive"])
    }
