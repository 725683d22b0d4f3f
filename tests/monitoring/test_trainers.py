"""The real trainers, watched: their losses are unchanged, and the record has the figures that they log."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional

import nbpkg
from tests.monitoring.jobs import Language, codes

pytestmark = pytest.mark.slow

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "vocab_size": 64,
    "seq_length": 8,
}


def rows(count=32):
    return torch.randint(3, 64, (count, 12), generator=torch.Generator().manual_seed(0)).tolist()


def settings(folder):
    return {
        "output_dir": folder,
        "max_steps": 5,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": True,
        "learning_rate": 1e-2,
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "disable_tqdm": True,
    }


def lora():
    import peft

    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, task_type="CAUSAL_LM")


def transformers_trainer(folder):
    import peft
    import transformers

    torch.manual_seed(0)
    model = peft.get_peft_model(nbpkg.example("llama", **SIZES)[0], lora())
    data = [{"input_ids": each, "labels": each} for each in rows()]
    arguments = transformers.TrainingArguments(
        **settings(folder), bf16=True, eval_strategy="steps", eval_steps=2
    )
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4])


def trl_trainer(folder):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="1")
    torch.manual_seed(0)
    return trl.SFTTrainer(
        nbpkg.example("llama", **SIZES)[0],
        trl.SFTConfig(**settings(folder), bf16=False),
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows()}),
        processing_class=tokenizer,
        peft_config=lora(),
    )


@pytest.mark.parametrize("build", [transformers_trainer, pytest.param(trl_trainer, marks=pytest.mark.slow)])
def test_a_trainer_with_lora_accumulation_and_checkpointing(build, tmp_path):
    weights = []
    for watching in (nullcontext(), nbpkg.watch(tmp_path / "run", at=[2], checks=["profile", "precision"])):
        trainer = build(tmp_path / "output")
        with watching:
            trainer.train()
        weights.append(list(trainer.model.parameters()))
    assert all(map(torch.equal, *weights))
    run, logs = (
        nbpkg.load(tmp_path / "run"),
        [each for each in trainer.state.log_history if "grad_norm" in each],
    )
    assert run.ok and run.meta["micro_batches"] == 2, run
    for ours, theirs in [("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "learning_rate")]:
        assert run.table[ours].tolist() == pytest.approx([float(each[theirs]) for each in logs], rel=1e-3)
    assert run.results[2]["profile"].table["count"].max() == 2
    with pytest.raises(nbpkg.Error, match=r"nbpkg\.watch"):
        nbpkg.profile(trainer, {})


def test_lightning(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = Language(dropout=0.1), []

        def training_step(self, batch, _):
            loss = functional.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[1].flatten())
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def fit(watching):
        torch.manual_seed(0)
        options = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "accelerator": "cpu",
        }
        trainer = lightning.Trainer(max_steps=4, accumulate_grad_batches=2, gradient_clip_val=0.5, **options)
        with watching:
            trainer.fit(task := Task(), (Language.batch(step) for step in range(8)))
        return task.losses

    losses = fit(nbpkg.watch(tmp_path, at=1, checks="sweep_model"))
    run = nbpkg.load(tmp_path)
    assert losses == fit(nullcontext()) and not codes(run), run
    assert run.table.loss.tolist() == pytest.approx(torch.tensor(losses).view(4, 2).mean(1).tolist())
    assert (
        run.table.clipped_grad_norm.tolist() == pytest.approx([0.5] * 4, rel=1e-3)
        and run.meta["model"] == "Task"
    )
