PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --constraint constraints.txt

VISION := .venv/vision

# Without cached bytecode, every command that a test starts would compile trainbench again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-training test-cluster test-gpu test-vision test-slow lint environments

run: .venv/.installed
	$(BIN)/trainbench run $(ARGS)

# Many tests mostly wait, so it takes four workers to keep two cores busy.
test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 4 tests/unit tests/e2e $(ARGS)

# Real training of every workload.
test-training: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 tests/training $(ARGS)

# Real Slurm and Ray on isolated hosts. Needs root, and the programs that .ci/run installs.
test-cluster: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 3 tests/cluster $(ARGS)

# This installs nothing, so that it works without internet. It uses .venv if there is one.
# `make test-gpu ON_CPU=1` rehearses the same tests and script without a GPU.
GPU_PYTHON := PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(BIN)/python),$(PYTHON))
test-gpu:
	$(GPU_PYTHON) -m pytest tests/gpu --numprocesses $(if $(ON_CPU),1 --gpu-tests-on-cpu,5) $(ARGS); \
		failed=$$?; $(GPU_PYTHON) perf/gpu.py $(if $(ON_CPU),--cpu --steps 10) && exit $$failed

# torchvision does not import beside the pinned CPU torch. All else comes from .venv.
test-vision: $(VISION)/.installed .venv/.installed-dev
	$(VISION)/bin/python -m pytest tests/training/test_retinanet.py $(ARGS)

# The tests that take too long for CI.
test-slow: .venv/.installed-dev
	$(BIN)/pytest -m slow $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

environments: .venv/.installed-dev $(VISION)/.installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --no-compile --editable '.[dev]'
	@# pip would compile on one core. Some packages ship files that do not compile, on purpose.
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@ .venv/.installed

$(VISION)/.installed: | $(BIN)/pip
	$(PYTHON) -m venv --without-pip $(VISION)
	$(BIN)/pip --python $(VISION)/bin/python install --no-compile torch==2.14.1 torchvision==0.29.1
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/python*/site-packages)')" \
		> "$$(echo $(VISION)/lib/python*/site-packages)/first.pth"
	touch $@
