"""A vocabulary is counted as transformers counts it."""

import json
import sys

import pytest

from nbpkg import Error
from nbpkg.planning.inputs import tokenizers as module
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.inputs.tokenizers import local_vocab_size

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["<unk>", "<|endoftext|>", "a", "b", "ab"]
IDS = {word: number for number, word in enumerate(WORDS)}
BERT_WORDS = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n##b\n"
MODELS = {
    "bpe": lambda: tokenizers.models.BPE(IDS, [("a", "b")]),
    "wordpiece": lambda: tokenizers.models.WordPiece(IDS, unk_token="<unk>"),
    "unigram": lambda: tokenizers.models.Unigram([(word, -1.0) for word in WORDS], 0),
}


def pretrained(path):
    return Flags({"tokenizer-type": "PretrainedFromHF", "tokenizer-name-or-path": str(path)})


def length(folder):
    return len(transformers.AutoTokenizer.from_pretrained(folder))


def save(folder, model="bpe"):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(MODELS[model]()), eos_token="<|endoftext|>", pad_token="<pad>"
    )
    tokenizer.add_tokens(["<tool>", "a"])
    tokenizer.save_pretrained(folder)


def configure(folder, **settings):
    path = folder / "tokenizer_config.json"
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | settings))


@pytest.mark.parametrize("model", MODELS)
def test_a_saved_tokenizer(tmp_path, model):
    save(tmp_path, model)
    megatron = Flags({"tokenizer-type": "HuggingFaceTokenizer", "tokenizer-model": str(tmp_path)})
    assert local_vocab_size(pretrained(tmp_path), tmp_path) == (length(tmp_path), "tokenizer.json")
    assert local_vocab_size(megatron, tmp_path) == (7, "tokenizer.json")


@pytest.mark.parametrize(
    "settings",
    [
        {"added_tokens_decoder": {"6": {"content": "<tool>"}, "7": {"content": "<think>"}}},
        {"bos_token": "<s>", "add_bos_token": False},
        {"bos_token": {"__type": "AddedToken", "content": "<s>"}},
        {"additional_special_tokens": ["<think>", "ab"]},
        {"extra_special_tokens": {"image_token": "<image>"}},
    ],
)
def test_tokens_that_only_the_config_names(tmp_path, settings):
    save(tmp_path)
    configure(tmp_path, **settings)
    assert local_vocab_size(pretrained(tmp_path), tmp_path)[0] == length(tmp_path) == 8


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_vocabulary_with_a_file_of_added_tokens(tmp_path, name):
    (tmp_path / "vocab.json").write_text(json.dumps(IDS))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    (tmp_path / "added_tokens.json").write_text('{"<tool>": 5}')
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": "<pad>"}')
    configure(tmp_path, tokenizer_class=name)
    assert local_vocab_size(pretrained(tmp_path), tmp_path) == (length(tmp_path), "vocab.json")


def test_a_list_of_word_pieces(tmp_path):
    (tmp_path / "vocab.txt").write_text(BERT_WORDS)
    configure(tmp_path, tokenizer_class="BertTokenizer")
    megatron = Flags({"tokenizer-type": "BertWordPieceLowerCase", "vocab-file": "vocab.txt"})
    assert local_vocab_size(pretrained(tmp_path), tmp_path) == (length(tmp_path), "vocab.txt")
    assert local_vocab_size(megatron, tmp_path) == (7, "vocab.txt")


def test_a_relative_path_is_tried_against_the_parents(tmp_path):
    (tmp_path / "gpt2.json").write_text(json.dumps(IDS))
    flags = Flags({"tokenizer-type": "GPT2BPETokenizer", "vocab-file": "./gpt2.json"})
    assert local_vocab_size(flags, tmp_path / "examples" / "gpt") == (5, "gpt2.json")


def test_sentence_pieces(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a cab", "a bad cab"]), model_writer=file, vocab_size=10, model_type="bpe"
        )
    flags = Flags({"tokenizer-type": "Llama2Tokenizer", "tokenizer-model": "tokenizer.model"})
    assert local_vocab_size(flags, tmp_path) == (10, "tokenizer.model")
    configure(tmp_path, tokenizer_class="LlamaTokenizer", pad_token="<pad>")
    assert local_vocab_size(pretrained(tmp_path), tmp_path) == (11, "tokenizer.model")
    (tmp_path / "tokenizer.model").write_text("not a model")
    with pytest.raises(Error, match=r"tokenizer\.model cannot be read"):
        local_vocab_size(flags, tmp_path)


def test_sentence_pieces_without_their_library(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    (tmp_path / "tokenizer.model").write_text("unread")
    flags = Flags({"tokenizer-type": "Llama2Tokenizer", "tokenizer-model": "tokenizer.model"})
    assert local_vocab_size(flags, tmp_path) is None


@pytest.mark.parametrize(
    "changes",
    [
        {"tokenizer-name-or-path": "elsewhere/model"},
        {"tokenizer-name-or-path": "x" * 5000},
        {"tokenizer-name-or-path": ""},
        {"tokenizer-name-or-path": ".\0"},
        {"tokenizer-name-or-path": "tokenizer.json"},
        {"tokenizer-type": "\0"},
        {"tokenizer-type": "NullTokenizer"},
        {"tokenizer-kwargs": "pad_token <other>"},
    ],
)
def test_flags_that_do_not_determine_the_size(tmp_path, changes):
    save(tmp_path)
    assert local_vocab_size(Flags({**pretrained(".").given, **changes}), tmp_path) is None


@pytest.mark.parametrize("auto_map", [{"AutoTokenizer": ["own.Own", None]}, ["own.Own", None]])
def test_a_tokenizer_with_its_own_code(tmp_path, auto_map):
    save(tmp_path)
    configure(tmp_path, auto_map=auto_map)
    assert local_vocab_size(pretrained(tmp_path), tmp_path) is None


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    "content",
    [b"", b'{"model": ', b"[]", b"\xff\x00\xfe", b"[" * 100_000, b"version https://git-lfs"],
    ids=["empty", "cut short", "a list", "binary", "deep", "a pointer"],
)
def test_a_damaged_file_is_named(tmp_path, name, content):
    save(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=f"{name} cannot be read.*vocab_size="):
        local_vocab_size(pretrained(tmp_path), tmp_path)


def test_a_file_that_is_too_large(tmp_path, monkeypatch):
    save(tmp_path)
    monkeypatch.setattr(module, "_MAX_BYTES", 100)
    with pytest.raises(Error, match="larger than"):
        local_vocab_size(pretrained(tmp_path), tmp_path)
