"""Parsing a YAML, JSON or TOML config, with messages for common typing mistakes."""

import json
import re
import sys
from collections.abc import Iterable
from typing import Any

import yaml

from nbpkg.errors import Error
from nbpkg.runtime.files import PathLike, as_path, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_BYTES = 256 * 2**10
_MAX_NODES = 100_000
# A string, which is kept, or else a comment or a trailing comma.
_JSON_EXTRAS = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/|,(?=\s*[]}])', re.DOTALL)
_HINTS = {
    r"(?m)^ *\t": "Indent with spaces, not tabs.",
    r"(?m)^[^#\n]*[：，“”]": "Use plain ASCII colons, commas and quotes.",
    r"(?m)^ *\w+:[^\s]": "Put a space after each colon.",
}


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does: `1e-4` is one, and `010` is ten."""


def _integer(loader: _Loader, node: Any) -> int:
    return int(node.value) if node.value.isdecimal() else loader.construct_yaml_int(node)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None
)
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_sequence)  # from `yaml.dump`


def read_document(path: PathLike) -> Any:
    text = read_text(path, _MAX_BYTES).replace("\xa0", " ")
    suffix = as_path(path).suffix.lower()
    try:
        if suffix == ".json":
            return json.loads(_JSON_EXTRAS.sub(lambda found: found[1] or "", text), object_pairs_hook=_unique)
        return tomllib.loads(text) if suffix == ".toml" else _yaml(text)
    except RecursionError:
        raise Error(f"{path} is nested too deeply, or has an alias that holds itself.") from None
    except (Error, ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        if line := re.search(r"\(at line (\d+)", cause):  # tomllib does not name the key
            cause += f": {text.splitlines()[int(line[1]) - 1].strip()[:80]}"
        if "overwrite" in cause or "twice" in cause:
            cause += ". Keep only one"
        hints = [hint for pattern, hint in _HINTS.items() if re.search(pattern, text)]
        hint = hints[0] if hints and suffix != ".json" else ""
        raise Error(f"Cannot read {path}: {cause}. {hint}".strip()) from None


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise Error(f"the key {key!r} is given twice")
        found[key] = value
    return found


def _yaml(text: str) -> Any:
    documents = [node for node in yaml.compose_all(text, _Loader) if node.value != ""]
    if len(documents) > 1:
        raise Error("it holds several documents, separated by `---`")
    if not documents:
        return None
    _expanded_size(documents[0], {})
    return _Loader("").construct_document(documents[0])


def _expanded_size(node: Any, sizes: dict[int, int]) -> int:
    """Returns how many values a node has. It refuses duplicate keys and alias bombs before anything is built."""
    if id(node) not in sizes:
        children = node.value if isinstance(node, yaml.CollectionNode) else []
        if isinstance(node, yaml.MappingNode):
            _unique(
                (key.value, None) for key, _ in children if isinstance(key.value, str) and key.value != "<<"
            )
            children = [each for pair in children for each in pair]
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    if sizes[id(node)] > _MAX_NODES:
        raise Error(f"with its aliases expanded, it has more than the limit of {_MAX_NODES:,} values")
    return sizes[id(node)]
