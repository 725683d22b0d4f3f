# `make report` and `make test` build .venv when they need it. To use an environment that you already have,
# as on an Ascend machine, name its interpreter: `make test PYTHON=python`.
VENV := .venv
PYTHON ?= $(VENV)/bin/python
READY := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/ready)
OLD_MEGATRON := build/megatron-core-0.12.1
MEGATRON_TESTS := tests/extraction/test_megatron.py tests/step/test_megatron.py \
	tests/step/test_mindspeed_patches.py tests/planning/test_models.py tests/planning/test_published.py
PYTEST := pytest -q -n 2 --dist loadgroup
TIMM := build/timm
WHEELS := build/ascend-wheels
# These are long, and owe little to torch's version.
NOT_ON_OLD_TORCH := results test_docs.py test_help.py test_notebooks.py cli/test_outputs.py cli/test_overwriting.py \
	planning/inputs planning/test_verdict.py kernels/test_testing.py
OLD_TORCH := build/torch-2.7.1
ASCEND_TRITON := build/triton-ascend
CONDA ?= $(shell command -v micromamba || command -v mamba || echo conda)
EXTRAS := cpu,plan,transformers,test,triton
SLOW := slow
ARGS ?=
# Most of what pip would compile is never imported.
INSTALL := install -q --no-compile
# Containers often set this, and then each of the many processes that tests start compiles nbpkg and pytest's plugins anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: report test test-slow test-mindspeed test-card lint unit notebooks test-torch-2.7 compile-ascend lab bench refresh

# Page faults are a large part of a CPU run, and huge pages have fewer.
report: $(READY)  ## Run the notebooks and write reports/*.html
	GLIBC_TUNABLES=$${GLIBC_TUNABLES-glibc.malloc.hugetlb=1} $(PYTHON) -m nbpkg report notebooks -o reports $(ARGS)

test: lint unit notebooks  ## All but the slow tests

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as run; run()"

unit: $(READY) $(WHEELS)
	$(PYTHON) -m $(PYTEST) -m "not slow" tests

# MindSpeed is built on the older Megatron, so its patches run on two ranks only there.
test-slow: $(READY) $(OLD_MEGATRON) $(TIMM)  ## Planted faults, the NPU simulator, two ranks, JupyterLab, a wheel, and megatron-core 0.12.1
	$(PYTHON) -m $(PYTEST) -m "$(SLOW)" tests --deselect tests/step/test_mindspeed_patches.py::test_on_both_ranks
	EXPECTED_MEGATRON=0.12.1 PYTHONPATH=$(OLD_MEGATRON):$$PYTHONPATH $(PYTHON) -m $(PYTEST) $(MEGATRON_TESTS)

notebooks: $(READY)
	$(PYTHON) -m pytest -q --nbval -n 2 --dist loadscope notebooks

test-torch-2.7: $(OLD_TORCH)/ready  ## The unit tests on mx_driving's torch, beside a torch_npu with no CANN
	$(OLD_TORCH)/bin/python -m $(PYTEST) -m "not slow or old_torch" tests $(addprefix --ignore=tests/,$(NOT_ON_OLD_TORCH))

test-mindspeed: $(READY)  ## The real MindSpeed-LLM. MINDSPEED_LLM, MINDSPEED and MEGATRON_LM name checkouts. ARGS goes to pytest.
	$(foreach name,MINDSPEED_LLM MINDSPEED MEGATRON_LM,$(if $($(name)),,$(error $(name) is not set. Name three checkouts: \
		make test-mindspeed MINDSPEED_LLM=path MINDSPEED=path MEGATRON_LM=path)))
	$(PYTHON) -m pytest -q tests/mindspeed $(ARGS)

test-card:  ## The card tests and short benchmarks. It installs nothing, and writes card-report.json
	$(if $(READY),$(or $(wildcard $(PYTHON)),python3),$(PYTHON)) -m tests.card $(ARGS)

compile-ascend: $(ASCEND_TRITON)/ready  ## Compile the Triton kernels for Ascend910B, as far as one can without CANN
	$(ASCEND_TRITON)/bin/python -m tests.ascend.compile_triton

lab: $(READY)  ## Open the notebooks in JupyterLab. ARGS goes to it, as in ARGS="--port 9000".
	$(PYTHON) -m jupyterlab notebooks $(if $(filter --ip --ip=% --ServerApp.ip%,$(ARGS)),,--ip 127.0.0.1) \
		$(if $(filter 0,$(shell id -u)),$(if $(filter --allow-root,$(ARGS)),,--allow-root)) $(ARGS)

bench: $(READY)  ## The benchmarks, each beside its peer. ARGS picks some. MINDSPEED_LLM, MEGATRON_LM and SIMUMAX name clones.
	$(PYTHON) -m tests.benchmarks $(ARGS)

refresh: $(READY)  ## Store new outputs in the notebooks. ARGS picks some.
	$(PYTHON) -m tests.refresh_notebooks $(ARGS)

# torch goes in first and alone, so that no other package pulls in another build of it.
$(VENV)/ready: pyproject.toml constraints.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip $(INSTALL) -c constraints.txt torch
	$(VENV)/bin/pip $(INSTALL) -c constraints.txt -e ".[lab,$(EXTRAS)]"
	touch $@

$(OLD_MEGATRON): | $(READY)
	$(PYTHON) -m pip install -q --no-deps --target $@ megatron-core==0.12.1

# Without its dependencies, since torchvision would break transformers. The test that imports it has a stub for that.
$(TIMM): | $(READY)
	$(PYTHON) -m pip $(INSTALL) --no-deps --target $@ timm==1.0.32

# These are only read. Without a network, the tests that read them are skipped.
$(WHEELS): | $(READY)
	-for each in torch-npu==2.13.0 torch-npu==2.7.1.post2 mx-driving==26.2.0.post2; do \
		$(PYTHON) -m pip download -q --no-deps --python-version 3.11 -d $@.part $$each || exit 1; \
	done && mv $@.part $@

$(OLD_TORCH)/ready: pyproject.toml
	$(CONDA) create -q -y -p ./$(OLD_TORCH) -c conda-forge python=3.11 pytorch-cpu=2.7.1 pip
	$(OLD_TORCH)/bin/python -m pip $(INSTALL) torch==2.7.1 megatron-core==0.16.1 -e ".[$(EXTRAS)]"
	$(OLD_TORCH)/bin/python -m pip $(INSTALL) --no-deps torch-npu==2.7.1.post2
	touch $@

# triton-ascend installs itself as `triton`, so it needs an environment of its own.
$(ASCEND_TRITON)/ready:
	python3 -m venv $(ASCEND_TRITON)
	$(ASCEND_TRITON)/bin/pip install -q -c constraints.txt torch numpy psutil pybind11 ascendnpu-ir==1.2.0
	$(ASCEND_TRITON)/bin/pip install -q --no-deps triton-ascend==3.2.0
	touch $@
