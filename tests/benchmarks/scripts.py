"""The share of other people's launch scripts that is read, in the checkouts that MINDSPEED_LLM and MEGATRON_LM name."""

import os
import re
from collections import Counter
from pathlib import Path

import nbpkg
from nbpkg.planning.copies import copy_of
from nbpkg.planning.inputs.launch import launch_of
from nbpkg.planning.inputs.recipe import read_recipe
from nbpkg.planning.inputs.script import Script

NAMES = {"MINDSPEED_LLM": r"(pretrain|tune)", "MEGATRON_LM": r".*(train|sft)"}
CHANGES = {
    "tensor-model-parallel-size": "4",
    "micro-batch-size": "3",
    "sequence-parallel": None,
    "recompute-granularity": "selective",
}


def steps_reached(path):
    yield "scripts"
    if not re.search(r"--(num-layers|hidden-size)", path.read_text(errors="replace")):
        return
    yield "with a model's flags"
    try:
        launch_of(script := Script.open(path))
        yield "read"
        copy_of(script, CHANGES, devices=32, cards_per_node=8)
        yield "copied"
        read_recipe(path, vocab_size=32000)
        yield "whose model is known, given its vocabulary"
        read_recipe(path)
        yield "whose model is known as they are"
    except nbpkg.Error:
        return


if __name__ == "__main__":
    for variable, name in NAMES.items():
        if variable not in os.environ:
            print(f"Not run: set {variable} to a clone.")
            continue
        paths = [
            path for path in Path(os.environ[variable], "examples").rglob("*.sh") if re.match(name, path.name)
        ]
        print(variable, dict(Counter(step for path in paths for step in steps_reached(path))))
