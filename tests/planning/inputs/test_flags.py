"""The table of flags. Defaults and meanings are those of Megatron-LM's and MindSpeed-LLM's argument parsers."""

import copy
import pickle
from importlib.resources import files

import pytest

from nbpkg.errors import Error
from nbpkg.planning.inputs.flags import COSTS, Flags, table
from nbpkg.planning.inputs.shell.text import UNKNOWN
from nbpkg.planning.strategy import Strategy

SPEC = "mindspeed_llm.tasks.models.spec.{}_spec layer_spec"


def test_the_table_is_well_formed():
    lines = files("nbpkg.planning.inputs").joinpath("flags.csv").read_text(encoding="utf-8").splitlines()
    assert len(table()) == len(lines) - 1, "a name is listed twice"
    for name, row in table().items():
        if row.newest_name != name:
            assert table()[row.newest_name].cost in COSTS, name
            continue
        assert row.cost in COSTS, name
        if "=" in name:
            assert table()[name.partition("=")[0]].takes in ("text", "list", "list?"), name
            continue
        assert row.takes.removesuffix("?") in ("switch", "int", "float", "text", "list"), name
        for default in {row.megatron, row.mindspeed} - {"", "n/a"}:
            {"int": int, "float": float}.get(row.takes, str)(default)


@pytest.mark.parametrize(
    ("given", "mindspeed"),
    [
        ({"use-flash-attn": "", "use-mcore-models": ""}, False),
        ({"use-fused-weighted-squared-relu": "", "padded-vocab-size": "32000"}, False),
        ({"use-fused-rmsnorm": ""}, True),
        ({"use-mc2": ""}, True),
        ({"moe-intermediate-size": "1408"}, True),  # though Megatron has its newer name
    ],
)
def test_a_flag_that_megatron_lacks_identifies_mindspeed(given, mindspeed):
    assert Flags(given).mindspeed is mindspeed


def test_defaults_depend_on_the_framework():
    megatron, mindspeed = Flags({}), Flags({}, mindspeed=True)
    assert (megatron.text("transformer-impl"), mindspeed.text("transformer-impl")) == (
        "transformer_engine",
        "local",
    )
    assert (megatron.text("attention-mask-type"), mindspeed.text("attention-mask-type")) == (None, "causal")
    assert megatron.number("make-vocab-size-divisible-by") == 128
    assert megatron.real("hidden-dropout") == 0.1
    assert megatron.words("cp-comm-type") == ["p2p"]
    assert not megatron.on("hidden-dropout")


def test_a_value_comes_before_the_callers_default_and_that_before_the_tables():
    assert Flags({"moe-router-topk": "8"}).number("moe-router-topk", 4) == 8
    assert Flags({}).number("moe-router-topk", 0) == 0
    assert Flags({}).number("moe-router-topk") == 2
    with pytest.raises(Error, match="--hidden-size is missing"):
        Flags({}).number("hidden-size")


@pytest.mark.parametrize("value", ["", "4k", "-1", "1.5", "8 8"])
def test_a_bad_count_is_refused(value):
    with pytest.raises(Error, match="--hidden-size must be a number, 0 or more"):
        Flags({"hidden-size": value}).number("hidden-size")


@pytest.mark.parametrize("value", ["nan", "inf", "-0.1"])
def test_a_bad_fraction_is_refused(value):
    with pytest.raises(Error, match="--hidden-dropout must be a number"):
        Flags({"hidden-dropout": value}).real("hidden-dropout")


def test_a_few_flags_may_be_negative():
    assert Flags({"first-k-dense-replace": "-1"}).number("first-k-dense-replace") == -1
    assert Flags({"moe-expert-capacity-factor": "-1"}).real("moe-expert-capacity-factor") == -1


def test_aliases_resolve_to_the_newest_name():
    flags = Flags({"qk-rope-head-dim": "32", "use-mc2": "", "num-layers-per-virtual-pipeline-stage": "2"})
    assert flags.number("qk-pos-emb-head-dim") == 32
    assert flags.on("use-ascend-coc", "use-ascend-mc2")
    assert flags.number("num-layers-per-virtual-pipeline-stage") == 2
    assert list(flags.without(["use-ascend-mc2", "qk-rope-head-dim"]).given) == [
        "num-layers-per-virtual-pipeline-stage"
    ]
    assert Flags({"num-lay": "2"}).with_cost("large") == ["--num-lay"]  # Megatron takes no abbreviations


def test_an_unlisted_name_raises_key_error():
    for ask in (Flags({}).on, Flags({}).text, Flags({}).with_cost):
        with pytest.raises(KeyError):
            ask("hiden-size")


def test_an_unknown_value_is_not_guessed():
    given = {"seq-length": f"{UNKNOWN}a command"}
    flags = Flags(given)
    flags.check()
    with pytest.raises(Error, match="--seq-length depends on a command"):
        flags.number("seq-length", 1)


def test_a_flag_with_an_unknown_value_still_has_a_cost():
    flags = Flags({"qlora": UNKNOWN, "optimizer": UNKNOWN, "save": UNKNOWN})
    assert flags.with_cost("large") == ["--qlora", "--optimizer"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"group-query-attention": "2"}, "--group-query-attention is a switch"),
        ({"use-mc2": "true"}, "--use-mc2 is a switch"),
        ({"lr": ""}, "--lr needs a value"),
        ({"normalization": ""}, "--normalization needs a value"),
    ],
)
def test_check_refuses_what_argparse_does(given, message):
    with pytest.raises(Error, match=message):
        Flags(given).check()


def test_check_passes_what_argparse_may():
    Flags({"load": "", "recompute-modules": "", "my-own-flag": "3", "bf16": ""}).check()


@pytest.mark.parametrize(
    ("name", "value", "cost", "spelled"),
    [
        ("data-path", "corpus", "none", "--data-path"),
        ("data-parallel-sharding-strategy", "optim_grads_params", "large", None),
        ("data-parallel-sharding-strategy", "no_shard", "none", None),
        ("optimizer", "adam", "none", None),
        ("optimizer", "muon", "large", None),
        ("stage", "sft", "modelled", None),
        ("stage", "dpo", "large", None),
        ("spec", SPEC.format("qwen3"), "modelled", None),
        ("spec", SPEC.format("mamba"), "parameters", None),
        ("spec", "my.own layer_spec", "parameters", None),
        ("position-embedding-type", "alibi", "large", None),
        ("context-parallel-algo", "ulysses_cp_algo", "strategy", None),
        ("context-parallel-algo", "adaptive_cp_algo", "large", None),
        ("noop-layers", "0", "strategy", "--noop-layers"),
        ("num-nextn-predict-layers", "0", "none", "--num-nextn-predict-layers"),
        ("rotary-percent", "1", "none", "--rotary-percent"),
        ("lr-of-my-own", "1", "large", "--lr-of-my-own"),
    ],
)
def test_a_given_flag_has_one_cost(name, value, cost, spelled):
    flags = Flags({name: value})
    assert flags.with_cost(cost) == flags.with_cost(*COSTS) == [spelled or f"--{name} {value}"]


def test_a_strategy_replaces_every_spelling_of_the_old_one():
    flags = Flags({"num-layers": "8", "recompute-activations": "", "num-layer-list": "3,5", "bf16": ""})
    changed = flags.with_strategy({"tensor-model-parallel-size": "2"})
    assert changed.given == {"num-layers": "8", "bf16": "", "tensor-model-parallel-size": "2"}
    assert changed.mindspeed
    assert flags.on("num-layer-list")


@pytest.mark.parametrize("mindspeed", [False, True])
def test_all_that_a_strategy_sets_is_replaced_by_the_next(mindspeed):
    for strategy in [
        Strategy(
            (4, 4), (7,), tp=2, cp=4, ulysses=2, vpp=2, ep=2, sp=True, recompute="block", recompute_layers=1
        ),
        Strategy((2, 4, 2), tp=2, vpp=2, tp_extends_ep=True, distributed_optimizer=True),
    ]:
        assert not Flags(strategy.flags(mindspeed)).with_strategy({}).given


def test_flags_are_immutable_and_hashable():
    given = {"bf16": ""}
    flags = Flags(given, mindspeed=True)
    given["fp16"] = ""
    assert not flags.on("fp16")
    assert {flags} == {pickle.loads(pickle.dumps(flags)), copy.deepcopy(flags)}
    with pytest.raises(AttributeError):
        flags.mindspeed = False
