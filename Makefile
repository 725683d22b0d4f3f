# `make report` and `make test` build .venv when they need it. To use an environment that you already have,
# as on an Ascend machine, name its interpreter: `make test PYTHON=python`.
VENV := .venv
PYTHON ?= $(VENV)/bin/python
READY := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/ready)
OLD_MEGATRON := build/megatron-core-0.12.1
ARGS ?=

.PHONY: report test lint unit notebooks lab bench refresh

report: $(READY)  ## Run the notebooks and write reports/*.html
	$(PYTHON) -m nbpkg report notebooks -o reports $(ARGS)

test: lint unit notebooks  ## Everything that must pass

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as run; run()"

unit: $(READY) $(OLD_MEGATRON)
	$(PYTHON) -m pytest -q -n 2
	EXPECTED_MEGATRON=0.12.1 PYTHONPATH=$(OLD_MEGATRON):$$PYTHONPATH $(PYTHON) -m pytest -q tests/extraction/test_megatron.py

notebooks: $(READY)
	$(PYTHON) -m pytest -q --nbval notebooks

lab: $(READY)  ## Open the notebooks in JupyterLab
	$(PYTHON) -m jupyterlab --ip 127.0.0.1 notebooks

bench: $(READY)  ## The benchmarks, each beside its peer. ARGS picks some.
	$(PYTHON) -m tests.benchmarks $(ARGS)

refresh: $(READY)  ## Store new outputs in the notebooks. ARGS picks some.
	$(PYTHON) -m tests.refresh_notebooks $(ARGS)

# torch goes in first and alone, so that no other package pulls in another build of it.
$(VENV)/ready: pyproject.toml constraints.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install -q -c constraints.txt torch
	$(VENV)/bin/pip install -q -c constraints.txt -e ".[lab,megatron,transformers,test]"
	touch $@

$(OLD_MEGATRON): | $(READY)
	$(PYTHON) -m pip install -q --no-deps --target $@ megatron-core==0.12.1
