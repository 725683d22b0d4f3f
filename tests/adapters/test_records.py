from dataclasses import MISSING, fields

import pytest

import nbpkg
from nbpkg import BlockAdapter, MethodLocation, ParamSource


def layout(cls):
    return [field.name if field.default is MISSING else (field.name, field.default) for field in fields(cls)]


def test_fields_are_tinkers_in_order():
    assert layout(MethodLocation) == [
        "source_method_path",
        "start_key_word",
        "end_key_word",
        ("cut_mode", False),
    ]
    assert layout(ParamSource) == ["name", ("source_name", None), ("from_forward", True)]
    assert layout(BlockAdapter) == [
        *("block_name", "method_location", "return_values", "append_method_signatures"),
        *("module_path", "weight_param_module", "input_source"),
    ]


def test_derived_values():
    assert (ParamSource("a").source_name, ParamSource("a", "b").source_name) == ("a", "b")
    adapter = BlockAdapter("x", MethodLocation(["m.C"], "from", None), [], None, "", [], [])
    assert (adapter.source_method_path, adapter.key_words) == (["m.C"], ("from", None))


@pytest.mark.parametrize("table", [nbpkg.legacy_block_adapters, nbpkg.mcore_block_adapters])
def test_shipped_tables(table):
    assert [each.block_name for each in table] == [
        "embedding",
        "transformer_block",
        "final_norm",
        "post_process",
    ]
