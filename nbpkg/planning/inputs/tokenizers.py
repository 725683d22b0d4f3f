"""The size of a tokenizer's vocabulary, counted in its files. No code that comes with a tokenizer is run."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from nbpkg.errors import Error, describe
from nbpkg.planning.inputs.flags import Flags

_MOST_BYTES = 64 * 2**20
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
# The Megatron under MindSpeed-LLM gives these some tokens that their files do not list.
_EXTENDED_UNDER_MINDSPEED = ("BertWordPieceCase", "BertWordPieceLowerCase", "SentencePieceTokenizer")
_FLAGS_THAT_ADD_TOKENS = ("tokenizer-kwargs", "special-tokens", "tokenizer-special-tokens")
# Without a tokenizer.json, the class decides what becomes of a file's tokens. These take them as they are.
_FILE_OF_CLASS = {
    "GPT2Tokenizer": "vocab.json",
    "Qwen2Tokenizer": "vocab.json",
    "BertTokenizer": "vocab.txt",
    "LlamaTokenizer": "tokenizer.model",
}


def size_at_hand(flags: Flags, folder: Path) -> tuple[int, str] | None:
    """Returns the size of the script's vocabulary, and the name of the file in which it was counted.

    The size is that before padding and --vocab-extra-ids. A relative path is tried against `folder` and its parents.
    Returns None if the files are not on this machine, or do not settle the size. Raises Error for a damaged file.
    """
    kind = _known(flags, "tokenizer-type")
    if kind not in _PATH_FLAGS or any(name in flags.given for name in _FLAGS_THAT_ADD_TOKENS):
        return None
    if flags.mindspeed and kind in _EXTENDED_UNDER_MINDSPEED:
        return None
    path = _found(_known(flags, _PATH_FLAGS[kind]), folder)
    if path is None:
        return None
    if kind in ("PretrainedFromHF", "HuggingFaceTokenizer"):
        with _reading(path):
            return _pretrained_size(path)
    read: Callable[[Path], set[str] | None] = _sentence_pieces
    if _PATH_FLAGS[kind] == "vocab-file":
        read = _json_keys if kind == "GPT2BPETokenizer" else _lines
    with _reading(path):
        tokens = read(path) if path.is_file() else None
    return None if tokens is None else (len(tokens), path.name)


def _known(flags: Flags, name: str) -> str:
    """Returns a flag's value, or "" if it is not given or only running the script would tell."""
    try:
        return flags.text(name) or ""
    except Error:
        return ""


def _found(typed: str, folder: Path) -> Path | None:
    if not typed:
        return None
    folder = folder.absolute()
    for base in (folder, *folder.parents):
        try:
            (base / typed).stat()
        except OSError:
            continue
        return base / typed
    return None


def _pretrained_size(folder: Path) -> tuple[int, str] | None:
    """Returns the `len` of what transformers' AutoTokenizer loads from a folder, and the main file's name."""
    config = _json_if_there(folder / "tokenizer_config.json")
    auto_map = config.get("auto_map") or {}
    has_own_code = isinstance(auto_map, list) or "AutoTokenizer" in auto_map
    if has_own_code:
        return None
    class_name = (config.get("tokenizer_class") or "").removesuffix("Fast")
    name = "tokenizer.json" if (folder / "tokenizer.json").is_file() else _FILE_OF_CLASS.get(class_name)
    if name is None or not (folder / name).is_file():
        return None
    readers: dict[str, Callable[[Path], set[str] | None]] = {
        "tokenizer.json": _whole_tokenizer,
        "vocab.json": _json_keys,
        "vocab.txt": _lines,
        "tokenizer.model": _sentence_pieces,
    }
    with _reading(folder / name):
        tokens = readers[name](folder / name)
    if tokens is None:
        return None
    if "added_tokens_decoder" in config:
        tokens.update(token["content"] for token in config["added_tokens_decoder"].values())
    else:
        tokens.update(_json_if_there(folder / "added_tokens.json"))
        tokens.update(_special_tokens(_json_if_there(folder / "special_tokens_map.json")))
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


def _whole_tokenizer(path: Path) -> set[str]:
    whole = _json(path)
    vocabulary = whole["model"]["vocab"]
    is_unigram = isinstance(vocabulary, list)
    tokens = [token for token, _score in vocabulary] if is_unigram else vocabulary.keys()
    return {*tokens, *(token["content"] for token in whole.get("added_tokens", []))}


def _json_keys(path: Path) -> set[str]:
    ids = _json(path)
    if not ids or not all(isinstance(number, int) for number in ids.values()):
        raise ValueError("it does not map tokens to numbers")
    return set(ids)


def _lines(path: Path) -> set[str]:
    return {line.strip() for line in _content(path).decode("utf-8").removesuffix("\n").split("\n")}


def _sentence_pieces(path: Path) -> set[str] | None:
    try:
        sentencepiece = import_module("sentencepiece")
    except ImportError:
        return None
    model = sentencepiece.SentencePieceProcessor(model_proto=_content(path))
    return {model.id_to_piece(number) for number in range(model.get_piece_size())}


def _json_if_there(path: Path) -> dict[str, Any]:
    with _reading(path):
        return _json(path) if path.is_file() else {}


def _json(path: Path) -> dict[str, Any]:
    value = json.loads(_content(path))
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise ValueError(f"it is larger than {_MOST_BYTES // 2**20} MiB")
    if not content:
        raise ValueError("it is empty")
    if content.startswith(b"version https://git-lfs"):
        raise ValueError("it is only a Git LFS pointer, which `git lfs pull` would replace")
    return content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns what a damaged file raises into an Error that names it."""
    try:
        yield
    except Error:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        reason = str(error) if type(error) is ValueError else describe(error)
        raise Error(
            f"The tokenizer at {path} cannot be read ({reason:.200}). Fetch it again, or pass `vocab_size=`."
        ) from error
