EXTRA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cu13 || echo cpu)
# What some tests drive the fleet with. They are skipped without it.
CLIENTS := $(if $(filter cpu,$(EXTRA)),--group clients) $(if $(shell command -v cc),--extra gym)
UV := .tools/bin/uv
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --editable . --requirements pyproject.toml --group dev
# It marks what .venv was last given, so that a second `make run` needs no network.
INSTALLED := .venv/installed-$(EXTRA)

# A file's tests share their engines, so each file stays on one worker. Engine tests often wait, so
# it takes three workers to keep two cores busy.
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder

.PHONY: install install-tests run test test-quick test-long gpu-test contract lint pins

install: $(INSTALLED)

run: install
	$(BIN)/fleet run configs/local.yaml $(ARGS)

install-tests: $(INSTALLED)-tests .venv-trainers/installed
	$(BIN)/python -m compileall -q fleet jobs tests  # hundreds of processes import them

test: install-tests
	$(PYTEST) -n 3 -m "not long" $(ARGS)

# Those that start no engine, Ray cluster or browser.
test-quick: install-tests
	$(PYTEST) -n 2 -m "not long and not engine" $(ARGS)

# Long learning runs, sweeps over architectures, and slow variants of other tests.
test-long: install-tests
	$(PYTEST) -n 3 -m long $(ARGS)

# All that needs one NVIDIA GPU, and neither Ray nor vLLM. It installs nothing.
PYTHON ?= $(or $(wildcard $(BIN)/python),python3)
GPU_RESULTS ?= gpu-results.json
gpu-test:
	$(PYTHON) -m pytest --confcutdir tests/gpu -m gpu tests/gpu $(ARGS)
	$(PYTHON) -c "import pathlib, fleet.bench.suite as s; s.run_benchmarks(['gpu'], pathlib.Path('$(GPU_RESULTS)'))"

# Our use of vLLM, against the makers' 0.36 wheel in a second environment. It needs no GPU.
contract: | $(UV) .venv-cu13
	$(INSTALL) --python .venv-cu13 --extra cu13 --constraints pins/cu13.txt --exact
	VLLM_TARGET_DEVICE=cpu .venv-cu13/bin/pytest -m contract tests/engine tests/profiles tests/recipes/trainer tests/server $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/hadolint Dockerfile

# Each version stays if pyproject.toml still allows it. ARGS=--upgrade takes the newest ones.
COMPILE := $(UV) pip compile --quiet --no-header --no-annotate --python-version 3.11 \
	--python-platform x86_64-manylinux_2_36
RESOLVE := $(COMPILE) pyproject.toml --group dev --extra gym --extra trl
pins: | $(UV)
	$(RESOLVE) --extra cpu --group clients --output-file pins/cpu.txt $(ARGS)
	$(COMPILE) --group trainers --output-file pins/trainers.txt $(ARGS)
	$(RESOLVE) --extra cu13 --output-file pins/cu13.txt $(ARGS)
# PyPI's vLLM 0.32 gives the bounds of the image's. It is built for CUDA 13, so that part is dropped.
	echo vllm==0.32.0 | $(RESOLVE) - --extra cu12 --output-file pins/cu12.txt $(ARGS)
	sed -i -E '/^nvidia-nccl-cu12/b; /^(vllm|torch|triton|cuda-|nvidia-)/d' pins/cu12.txt

$(INSTALLED)-tests: FOR_TESTS := --exact $(CLIENTS)
$(INSTALLED) $(INSTALLED)-tests: pyproject.toml pins/$(EXTRA).txt | $(UV) .venv
	rm -f .venv/installed-*
	$(INSTALL) --python .venv --extra $(EXTRA) --constraints pins/$(EXTRA).txt $(FOR_TESTS)
	touch $(INSTALLED) $@

# verl's and SkyRL's own clients, for the tests. As a user would, it adds only our plugin to them.
.venv-trainers/installed: pyproject.toml pins/trainers.txt | $(UV) .venv-trainers
	$(UV) pip install --quiet --python .venv-trainers --requirements pins/trainers.txt --no-compile-bytecode
	$(UV) pip install --quiet --python .venv-trainers --no-deps --editable . --no-compile-bytecode
	touch $@

.venv .venv-cu13 .venv-trainers: | $(UV)
	$(UV) venv --quiet $@

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv==0.13.15
