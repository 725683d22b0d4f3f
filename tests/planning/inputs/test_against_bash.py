"""Differential tests: a script is read as bash runs it or is refused, and a copy launches what was wanted."""

import math
import random
import shutil
import subprocess
from dataclasses import dataclass
from itertools import takewhile

import pytest

from nbpkg import Error
from nbpkg.planning.copies import copy_of
from nbpkg.planning.inputs.launch import launch_of
from nbpkg.planning.inputs.script import Script
from tests.planning.inputs.random_scripts import case_of

SEEDS = range(200)
UNKNOWN = "\0"
UTILITIES = ["bash", "cat", "date", "dirname", "expr", "grep", "tee"]
LAUNCHERS = ["torchrun", "python", "python3", "msrun", "deepspeed", "srun"]
PROGRAMS = ["pretrain_gpt.py", "training.pretrain"]
STUB = """#!/bin/sh
{ printf '%s\\0' "${0##*/}" "$@"; printf '\\1'; } >> "${0%/*}/launches"
"""
# The options whose product is the number of devices.
FACTORS = {
    "torchrun": ["nnodes", "nproc-per-node"],
    "msrun": ["worker-num"],
    "deepspeed": ["num-nodes", "num-gpus"],
    "srun": ["nodes", "ntasks-per-node"],
}
PER_NODE = ["nproc-per-node", "local-worker-num", "num-gpus", "ntasks-per-node"]
CHANGES = {
    "tensor-model-parallel-size": ["1", "4", "16"],
    "pipeline-model-parallel-size": ["2", None],
    "global-batch-size": ["64"],
    "sequence-parallel": ["", None],
    "swiglu": ["", None],
}


def has_modern_bash():
    return shutil.which("bash") and subprocess.run(["bash", "-c", "((BASH_VERSINFO >= 5))"]).returncode == 0


pytestmark = [pytest.mark.slow, pytest.mark.skipif(not has_modern_bash(), reason="needs bash 5")]


@dataclass
class Launched:
    """What a stub launcher was given."""

    launcher: str
    options: list[tuple[str, str]]
    program: dict[str, str]

    def values(self, name):
        return [value for option, value in self.options if option.replace("_", "-") == name]

    @property
    def devices(self):
        return math.prod(int(value) for name in FACTORS[self.launcher] for value in self.values(name)[-1:])


def flags_in(words):
    """Returns each flag's name, with the words after it joined by spaces."""
    flags = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            flags.append((name, [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
    return [(name, " ".join(values)) for name, values in flags]


def launched_by(words):
    before = list(takewhile(lambda word: word not in PROGRAMS, words))
    is_torch = any(word == "torchrun" or word.startswith("torch.distributed.") for word in before)
    options = [word for word in before[1:] if word not in ("-m", "python", "torchrun")]
    program = dict(flags_in(words[len(before) + 1 :]))
    return Launched("torchrun" if is_torch else words[0], flags_in(options), program)


class Bash:
    """Runs scripts in a folder of its own, where a launcher only records its arguments."""

    def __init__(self, folder):
        self.folder, self.tools = folder, folder / "bin"
        self.tools.mkdir()
        for name in UTILITIES:
            (self.tools / name).symlink_to(shutil.which(name))
        for name in LAUNCHERS:
            (self.tools / name).write_text(STUB)
            (self.tools / name).chmod(0o755)

    def write(self, case):
        (self.folder / "common.sh").write_text(case.common)
        (self.folder / "train.sh").write_text(case.text)
        return self.folder / "train.sh"

    def run(self, path, case):
        log = self.tools / "launches"
        log.write_text("")
        done = subprocess.run(
            [self.tools / "bash", "--norc", path, *case.args],
            cwd=self.folder,
            env={"PATH": str(self.tools), **case.env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=20,
        )
        launches = log.read_text().split("\1")[:-1]
        assert len(launches) == 1, f"{len(launches)} launches. {done.stderr}"
        return launched_by(launches[0].split("\0")[:-1])


def check_reading(bash, seed):
    """Returns whether all of the script was read. Fails if any of it was misread."""
    case = case_of(seed)
    path = bash.write(case)
    real = bash.run(path, case)
    try:
        launch = launch_of(Script.open(path, env=case.env, args=case.args))
    except Error:
        return False
    unknown = {name for name, value in launch.program.items() if UNKNOWN in name + value}
    read = {name: value for name, value in launch.program.items() if name not in unknown}
    refused = {name.replace(UNKNOWN, "") for name in unknown}
    assert launch.devices in (None, real.devices)
    assert {name: real.program.get(name) for name in read} == read
    may_have_any_flag = "" in refused
    assert may_have_any_flag or set(real.program) <= set(read) | refused
    return not unknown and launch.devices is not None


def check_copy(bash, seed):
    """Returns whether a copy was made. Fails if it launches anything but what was wanted."""
    case, rng = case_of(seed), random.Random(seed)
    changes = {name: rng.choice(CHANGES[name]) for name in rng.sample(list(CHANGES), 3)}
    devices = rng.choice([4, 8, 16, 32])
    path = bash.write(case)
    try:
        script = Script.open(path, env=case.env, args=case.args)
        copy = copy_of(script, changes, devices=devices, cards_per_node=8)
    except Error:
        return False
    wanted = bash.run(path, case).program | changes
    (bash.folder / "copy.sh").write_bytes(copy.content)
    real = bash.run(bash.folder / "copy.sh", case)
    assert real.program == {name: value for name, value in wanted.items() if value is not None}
    for name in [*FACTORS[real.launcher], *PER_NODE]:
        assert len(real.values(name)) <= 1, f"--{name} is given twice"
    assert real.devices == devices
    for name in PER_NODE:
        assert all(int(value) <= 8 and devices % int(value) == 0 for value in real.values(name))
    return True


@pytest.mark.parametrize(("check", "min_accepted"), [(check_reading, 0.85), (check_copy, 0.85)])
def test_random_scripts(tmp_path, check, min_accepted):
    bash, accepted = Bash(tmp_path), 0
    for seed in SEEDS:
        try:
            accepted += check(bash, seed)
        except Exception as error:
            raise AssertionError(f"Seed {seed}:\n{case_of(seed).text}") from error
    assert accepted >= min_accepted * len(SEEDS)
