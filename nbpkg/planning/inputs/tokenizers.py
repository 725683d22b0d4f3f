"""Count a tokenizer's vocabulary from its files. No code that comes with a tokenizer is run."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nbpkg.errors import Error, describe
from nbpkg.planning.inputs.flags import Flags

_MAX_BYTES = 64 * 2**20
# The flag that says where a tokenizer's files are.
_PATH_FLAGS = {
    "PretrainedFromHF": "tokenizer-name-or-path",
    "HuggingFaceTokenizer": "tokenizer-model",
    "GPT2BPETokenizer": "vocab-file",
    "BertWordPieceCase": "vocab-file",
    "BertWordPieceLowerCase": "vocab-file",
    "Llama2Tokenizer": "tokenizer-model",
    "GPTSentencePieceTokenizer": "tokenizer-model",
    "SentencePieceTokenizer": "tokenizer-model",
}
# The Megatron under MindSpeed-LLM adds tokens to these that their files do not list.
_EXTENDED_UNDER_MINDSPEED = ("BertWordPieceCase", "BertWordPieceLowerCase", "SentencePieceTokenizer")
_FLAGS_THAT_ADD_TOKENS = ("tokenizer-kwargs", "special-tokens", "tokenizer-special-tokens")
# Without a tokenizer.json, the class decides which of a file's tokens are used. These use them all.
_FILE_OF_CLASS = {
    "GPT2Tokenizer": "vocab.json",
    "Qwen2Tokenizer": "vocab.json",
    "BertTokenizer": "vocab.txt",
    "LlamaTokenizer": "tokenizer.model",
}


def local_vocab_size(flags: Flags, folder: Path) -> tuple[int, str] | None:
    """Returns the size of the script's vocabulary, and the name of the file in which it was counted.

    The size is that before padding and --vocab-extra-ids. A relative path is tried against `folder` and its parents.
    Returns None if the files are not on this machine, or do not determine the size. Raises Error for a damaged file.
    """
    kind = _known(flags, "tokenizer-type")
    if kind not in _PATH_FLAGS or any(name in flags.given for name in _FLAGS_THAT_ADD_TOKENS):
        return None
    if flags.mindspeed and kind in _EXTENDED_UNDER_MINDSPEED:
        return None
    typed, folder = _known(flags, _PATH_FLAGS[kind]), folder.absolute()
    path = next(filter(os.path.exists, (base / typed for base in (folder, *folder.parents))), None)
    if not typed or path is None:
        return None
    with _reading(path):
        if kind in ("PretrainedFromHF", "HuggingFaceTokenizer"):
            return _pretrained_size(path)
        vocab_file = "vocab.json" if kind == "GPT2BPETokenizer" else "vocab.txt"
        tokens = _tokens(path, vocab_file if _PATH_FLAGS[kind] == "vocab-file" else "tokenizer.model")
    return None if tokens is None else (len(tokens), path.name)


def _known(flags: Flags, name: str) -> str:
    """Returns a flag's value, or "" if it is not given or is unknown."""
    try:
        return flags.text(name) or ""
    except Error:
        return ""


def _pretrained_size(folder: Path) -> tuple[int, str] | None:
    """Returns the `len` of what transformers' AutoTokenizer loads from a folder, and the main file's name."""
    config = _optional_json(folder / "tokenizer_config.json")
    auto_map = config.get("auto_map") or {}
    if isinstance(auto_map, list) or "AutoTokenizer" in auto_map:  # it has its own code
        return None
    class_name = (config.get("tokenizer_class") or "").removesuffix("Fast")
    name = "tokenizer.json" if (folder / "tokenizer.json").is_file() else _FILE_OF_CLASS.get(class_name)
    if name is None or (tokens := _tokens(folder / name, name)) is None:
        return None
    if "added_tokens_decoder" in config:
        tokens.update(token["content"] for token in config["added_tokens_decoder"].values())
    else:
        tokens.update(_optional_json(folder / "added_tokens.json"))
        tokens.update(_special_tokens(_optional_json(folder / "special_tokens_map.json")))
    tokens.update(_special_tokens(config))
    return len(tokens), name


def _special_tokens(config: dict[str, Any]) -> list[str]:
    """Returns the tokens that a config names. transformers adds those that the vocabulary lacks."""
    named = [value for key, value in config.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = config.get(key) or []
        named.extend(listed.values() if isinstance(listed, dict) else listed)
    contents = [token.get("content") if isinstance(token, dict) else token for token in named]
    return [content for content in contents if isinstance(content, str) and content]


def _tokens(path: Path, file_format: str) -> set[str] | None:
    """Returns the tokens in a file, or None if it is missing. `file_format` is the usual name of such a file."""
    with _reading(path):
        if not path.is_file():
            return None
        if file_format == "tokenizer.model":
            return _sentence_pieces(path)
        if file_format == "vocab.txt":
            return {line.strip() for line in _content(path).decode("utf-8").removesuffix("\n").split("\n")}
        content = _json(path)
        if file_format == "tokenizer.json":
            return _fast_tokenizer(content)
        if not content or not all(isinstance(number, int) for number in content.values()):
            raise ValueError("it does not map tokens to numbers")
        return set(content)


def _fast_tokenizer(tokenizer: dict[str, Any]) -> set[str]:
    vocabulary = tokenizer["model"]["vocab"]
    is_unigram = isinstance(vocabulary, list)
    tokens = [token for token, _score in vocabulary] if is_unigram else vocabulary.keys()
    return {*tokens, *(token["content"] for token in tokenizer.get("added_tokens", []))}


def _sentence_pieces(path: Path) -> set[str] | None:
    try:
        import sentencepiece
    except ImportError:
        return None
    model = sentencepiece.SentencePieceProcessor(model_proto=_content(path))
    return {model.id_to_piece(number) for number in range(model.get_piece_size())}


def _optional_json(path: Path) -> dict[str, Any]:
    with _reading(path):
        return _json(path) if path.is_file() else {}


def _json(path: Path) -> dict[str, Any]:
    value = json.loads(_content(path))
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES // 2**20} MiB")
    if not content:
        raise ValueError("it is empty")
    if content.startswith(b"version https://git-lfs"):
        raise ValueError("it is only a Git LFS pointer, which `git lfs pull` would replace")
    return content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns an exception from parsing a damaged file into an Error that names the file."""
    try:
        yield
    except Error:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        reason = str(error) if type(error) is ValueError else describe(error)
        raise Error(
            f"The tokenizer at {path} cannot be read ({reason:.200}). Fetch it again, or pass `vocab_size=`."
        ) from error
