"""Each notebook on other material, by its parameters alone. Its cells then run again, to the same outputs."""

import configparser
import copy
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
import transformers
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

import nbpkg
from nbpkg.results.reports import running
from tests.model_check.sweep.test_npu_support import wheel
from tests.refresh_notebooks import NOTEBOOKS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("notebook parameters")]
ROOT = Path(__file__).parents[1]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
CONVOLUTIONS = {"conv_dim": [8, 8], "conv_stride": [20, 16], "conv_kernel": [20, 16]}
MODELS = {
    "language": ("LlamaForCausalLM", TEXT),
    "encoder": ("BertModel", TEXT),
    "vision": ("ViTForImageClassification", SIZES | {"image_size": 16, "patch_size": 8}),
    "speech": ("Wav2Vec2ForCTC", TEXT | CONVOLUTIONS | {"num_conv_pos_embeddings": 4}),
}
SCRIPT = """torchrun --nproc_per_node 2 pretrain_gpt.py --num-layers 2 --hidden-size 64 --num-attention-heads 1 \\
    --vocab-size 256 --seq-length 32 --max-position-embeddings 32 --micro-batch-size 1 --global-batch-size 4"""


@pytest.fixture(scope="module")
def kernel():
    """One for all the notebooks, since their imports take longer than their work."""
    manager = KernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    manager.start_kernel(env=environment | {"NBPKG_DEVICE": "cpu"})
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.fixture
def run(kernel, tmp_path):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    (tmp_path / "notebooks").mkdir()

    def run(number, again=True, **parameters):
        """Returns the verdicts, each as (status, headline), and what was printed."""
        notebook = running.read_notebook(NOTEBOOKS[number])
        assert set(parameters) <= set(running.parameter_names(notebook))
        running.set_parameters(notebook, parameters)
        cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
        repeats = copy.deepcopy(cells[:1:-1]) if again else []  # all but the parameters
        for cell in repeats:
            cell.id += "-again"
        start = nbformat.v4.new_code_cell(f"%reset -f\n%cd -q {tmp_path / 'notebooks'}")
        notebook.cells = [start, *cells, *repeats]
        client = NotebookClient(notebook, km=kernel, timeout=900, store_widget_state=False)
        try:
            client.execute()
        finally:
            client.kc.stop_channels()
        for first, second in zip(cells[::-1], repeats, strict=False):
            assert comparable(first) == comparable(second), first.source
        outputs = [output for cell in cells for output in cell.outputs]
        assert not [each for each in outputs if each.output_type == "error"]
        verdicts = [each.metadata["nbpkg"] for each in outputs if "nbpkg" in each.get("metadata", {})]
        printed = "".join(each.text for each in outputs if each.get("name") == "stdout")
        return [(each["status"], each["headline"]) for each in verdicts], printed

    return run


def comparable(cell):
    """Returns a cell's outputs, with measured values masked as they are for nbval."""
    rules = configparser.ConfigParser(interpolation=None)
    rules.read(ROOT / "tests" / "nbval.cfg", encoding="utf-8")
    shown = [each.data for each in cell.outputs if "data" in each]
    texts = [each.get("text/html", each.get("text/plain", "")) for each in shown]
    texts.append("".join(each.text for each in cell.outputs if each.get("name") == "stdout"))
    for name in rules.sections():
        texts = [re.sub(rules[name]["regex"], rules[name]["replace"], text) for text in texts]
    return [text for text in texts if text]


def saved(kind, folder):
    name, config = MODELS[kind]
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    cls(cls.config_class(**config)).save_pretrained(folder / kind)
    return str(folder / kind)


def statuses(verdicts):
    return [status for status, _ in verdicts]


@pytest.mark.parametrize("kind", MODELS)
def test_00_needs_only_a_models_name(run, tmp_path, kind):
    verdicts, printed = run(0, kind == "vision", model_name=saved(kind, tmp_path), torch_npu=wheel(tmp_path))
    assert statuses(verdicts) == ["pass", "pass", "fail", "fail"], verdicts
    assert MODELS[kind][0] in verdicts[0][1] and verdicts[3][1].startswith("vendor.store")
    files = ["gpu.safetensors", "for_the_vendor/reproduce.py", "for_the_vendor/case.safetensors"]
    assert all(f"output/00/{name}" in printed for name in files)
    assert all((tmp_path / "notebooks/output/00" / name).is_file() for name in files)
    assert "Supply a function that takes (torch.float32[" in printed
    if kind == "vision":
        command = [sys.executable, "reproduce.py", "torch:clone"]
        assert subprocess.run(command, cwd=tmp_path / "notebooks/output/00/for_the_vendor").returncode == 0


def test_01(run):
    options = {"num_layers": 2, "hidden_size": 32, "vocab_size": 64, "normalization": "RMSNorm"}
    verdicts, printed = run(1, model_options=options, grid={"seq_length": [16]})
    assert len(verdicts) == 3 and "fail" not in statuses(verdicts)
    assert int(re.search(r"now keep only (\d+)%", printed)[1]) < 50


def test_02(run):
    verdicts, _ = run(2, kernel="swiglu", grid={"dtype": ["float32", "bfloat16"]})
    assert (
        statuses(verdicts) == ["pass", "pass", "fail", "pass", "fail", "pass"] and "swiglu" in verdicts[0][1]
    )


def test_03(run, tmp_path):
    text = (ROOT / "data/finetune.yaml").read_text().replace("layer_decay: 0.75", "layer_decay: 0.9")
    (tmp_path / "mine.yaml").write_text(text)
    short = {"layer_decays": [0.5], "seeds": [3], "epochs": 2}
    verdicts, _ = run(3, model_name=saved("language", tmp_path), config_file=tmp_path / "mine.yaml", **short)
    assert statuses(verdicts) == ["pass", "fail"] and "LlamaForCausalLM" in verdicts[0][1]


@pytest.mark.parametrize("kind", ["language", "vision"])
def test_04(run, tmp_path, kind):
    verdicts, _ = run(4, kind == "vision", model_name=saved(kind, tmp_path))
    assert len(verdicts) == 3 and "fail" not in statuses(verdicts)


def test_05_on_a_model_that_a_file_builds(run, tmp_path):
    (tmp_path / "notebooks/my_model.py").write_text(
        "import torch\nfrom torch import nn\n\n\ndef build():\n"
        "    layers = nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)\n"
        "    return nn.Sequential(*layers), torch.randn(4, 8)\n"
    )
    verdicts, printed = run(5, model_name="my_model.py:build", dtype="float32")
    assert statuses(verdicts) == ["pass", "fail", "fail", "pass"]
    assert printed == "The fault is in 2.\n" and verdicts[1][1].startswith("2 is the first module")


@pytest.mark.outside_ci
def test_06(run, tmp_path):
    (tmp_path / "mine.sh").write_text(SCRIPT)
    model = {"model_type": "qwen3", "num_hidden_layers": 1, "vocab_size": 1024}
    verdicts, _ = run(6, script=tmp_path / "mine.sh", card="A3", fsdp_model=model, processes=0)
    assert statuses(verdicts) == ["pass"] * 4 and "2 cards" in verdicts[0][1]


def test_07_on_scripts_and_on_folders(run, tmp_path):
    job = f"../data/fine_tune.py {saved('language', tmp_path)}"
    verdicts, printed = run(7, trusted=job, ported=f"{job} --port buggy", fixed=f"{job} --port fixed")
    assert statuses(verdicts) == ["fail", "pass", "pass"] and "output/07/ported" in printed
    folders = {name: str(tmp_path / "notebooks/output/07" / name) for name in ("trusted", "ported")}
    first = nbpkg.compare_runs(*folders.values()).first_difference
    assert (first.step, first["name"]) == (8, "model.layers.1.mlp.act_fn")
    assert run(7, False, **folders, fixed=None)[0] == verdicts[:2]
