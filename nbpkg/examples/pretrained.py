"""Models from the Hugging Face hub or from a folder, each with a batch that suits it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn

from nbpkg.errors import Error, describe
from nbpkg.examples.families import Example, gpt2, transformers
from nbpkg.results.verdict import Finding, listed
from nbpkg.step.session import ORIGIN_FINDINGS

Batches = Callable[..., dict[str, Any]]
_RANDOM_WEIGHTS = Finding(
    "random_weights", "warning", "The weights are random.", "Faults that depend on them need the real ones."
)


@contextmanager
def _quietly() -> Iterator[None]:
    logs = transformers.logging
    with ExitStack() as stack:
        stack.callback(logs.set_verbosity, logs.get_verbosity())
        if logs.is_progress_bar_enabled():
            stack.callback(logs.enable_progress_bar)
        logs.set_verbosity_error()
        logs.disable_progress_bar()
        yield


def open_model(name: str, random_weights: bool = False) -> tuple[nn.Module, Batches]:
    """Returns the model of a folder or a hub name, and a function that makes batches for it.

    Only safetensors are read, and no code from the hub is run. With `random_weights`, only the config is.
    """
    folder = Path(name).expanduser()
    if folder.is_dir() and not random_weights and not any(folder.glob("*.safetensors")):
        raise Error(
            f"{name} has no weights as safetensors, and pickled ones such as pytorch_model.bin are never opened. "
            "Convert them with `save_pretrained`, or pass --random-weights."
        )
    try:
        with _quietly():
            source = folder if folder.is_dir() else _hub_name_or_cache(name)
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            cls = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
            if random_weights:
                model = cls.from_config(config) if cls is transformers.AutoModel else cls(config)
                findings = [_RANDOM_WEIGHTS]
            else:
                options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
                model, loaded = cls.from_pretrained(source, **options)
                missing = sorted(loaded["missing_keys"])
                findings = [_missing_weights(model, missing)] if missing else []
            if model.loss_type is None and "LMHead" in cls.__name__:
                model.loss_type = "ForCausalLM"  # else transformers warns, and assumes so
            sample = _sample_tokens(source)
            has_text = sample is not None and model.main_input_name == "input_ids"
            batch = "sample English text" if has_text else "random values"
            findings.append(Finding("batch", "note", f"The default batch is {batch}."))
            vars(model)[ORIGIN_FINDINGS] = findings
            return model, _batches(model, sample, source)
    except Exception as error:  # transformers, the hub and safetensors share no base class
        cause = describe(error).splitlines()[0]
        raise Error(f"Cannot open {name!r} as a folder or on the hub: {cause}") from error


def _missing_weights(model: nn.Module, names: list[str]) -> Finding:
    text = f"The checkpoint lacks {listed(names)}, so those weights are random."
    advice = "Check `architectures` in its config.json, or build the model yourself and pass that."
    sizes = {name: each.numel() for name, each in model.named_parameters()}
    is_much = sum(sizes.get(name, 0) for name in names) > 0.01 * sum(sizes.values())  # more than a new head
    return Finding("missing_weights", "inconclusive" if is_much else "warning", text, advice)


def _hub_name_or_cache(name: str) -> str:
    """Returns the hub name, or offline its cached folder. It asks once, where transformers retries for minutes."""
    import huggingface_hub as hub

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=10)
    except Exception:  # its network errors are those of requests or of httpx, by version
        cached = hub.try_to_load_from_cache(name, "model.safetensors")
        if not isinstance(cached, str):
            raise
        return str(Path(cached).parent)
    return name


def _sample_tokens(source: str | Path) -> torch.Tensor | None:
    """Returns the tokens of real text that every machine has: Python's language reference."""
    with suppress(Exception):  # tokenizers raises plain Exceptions
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        tokens = torch.tensor(tokenizer(" ".join(topics["execmodel"].split()))["input_ids"])
        return tokens if len(tokens.unique()) > 10 else None
    return None


def _batches(model: Any, sample: torch.Tensor | None, source: str | Path) -> Batches:
    config, main = model.config, model.main_input_name
    takes = inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)

    def batch(micro_batch: int = 2, seq_length: int = 128, image_size: int | None = None) -> dict[str, Any]:
        inputs = {}
        if main == "pixel_values" or "return_loss" in takes:  # as in CLIP, which takes images and text
            side = image_size or getattr(vision, "image_size", None) or 224
            sides = side if isinstance(side, list | tuple) else (side, side)
            inputs["pixel_values"] = torch.randn(micro_batch, getattr(vision, "num_channels", 3), *sides)
        elif main == "input_values" and not hasattr(config, "num_mel_bins"):
            inputs[main] = torch.randn(micro_batch, 320 * seq_length)
        elif main != "input_ids" and config.model_type != "whisper":  # other spectrograms have many layouts
            inputs[main] = _spectrograms(source, torch.randn(micro_batch, 320 * seq_length))[main]
        shape, words = (micro_batch, seq_length), getattr(config.get_text_config(), "vocab_size", None)
        if main != "input_ids" and not ("decoder_input_ids" in takes and words):
            return inputs
        if sample is None:
            tokens = torch.randint(words or 0, shape)
        else:
            tokens = sample[torch.arange(micro_batch * seq_length) % len(sample)].view(shape)
        if main == "input_ids":
            inputs[main] = tokens
        elif main not in inputs:
            inputs[main] = torch.randn(micro_batch, config.num_mel_bins, 2 * config.max_source_positions)
        if "labels" in takes and model.get_output_embeddings() is not None:
            inputs["labels"] = tokens.clone()
        if "decoder_input_ids" in takes and ("labels" not in inputs or main == "pixel_values"):
            inputs["decoder_input_ids"] = tokens.clone()
        return inputs

    return batch


def _spectrograms(source: str | Path, sounds: torch.Tensor) -> Any:
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(source, trust_remote_code=False)
        return extractor(list(sounds.numpy()), sampling_rate=extractor.sampling_rate, return_tensors="pt")
    except Exception as error:
        raise Error(f"This model's batch needs its feature extractor: {describe(error)}") from error


def distilgpt2(*, micro_batch: int = 2, seq_length: int = 128, random_weights: bool = False) -> Example:
    """Returns the pretrained distilgpt2, or with `random_weights` one of its size that needs no hub."""
    if random_weights:
        sizes = {"n_embd": 768, "n_layer": 6, "n_head": 12, "vocab_size": 50257}
        model, inputs = gpt2(micro_batch=micro_batch, seq_length=seq_length, **sizes)
        vars(model)[ORIGIN_FINDINGS] = [_RANDOM_WEIGHTS]
        return model, inputs
    try:
        model, batch = open_model("distilbert/distilgpt2")
    except Error as error:
        raise Error(f"{error} Offline, pass `random_weights=True` or --random-weights.") from error
    return model, batch(micro_batch, seq_length)
