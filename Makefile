EXTRA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cu13 || echo cpu)
# What some tests drive the fleet with. They are skipped without it.
CLIENTS := $(if $(filter cpu,$(EXTRA)),--group clients) $(if $(shell command -v cc),--extra gym)
UV := .tools/bin/uv
BIN := .venv/bin

# A file's tests share their engines, so each file stays on one worker. Engine tests often wait, so
# it takes three workers to keep two cores busy.
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder

.PHONY: install install-tests run test test-quick test-long gpu-test contract lint

install: $(UV)
	$(UV) sync --quiet --inexact --extra $(EXTRA)

run: install
	$(BIN)/fleet run configs/local.yaml $(ARGS)

install-tests: $(UV)
	$(UV) sync --quiet --extra $(EXTRA) $(CLIENTS)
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

# Our use of vLLM, against the makers' 0.35 wheel in a second environment. It needs no GPU.
contract: $(UV)
	UV_PROJECT_ENVIRONMENT=.venv-cu13 $(UV) sync --quiet --extra cu13
	VLLM_TARGET_DEVICE=cpu .venv-cu13/bin/pytest -m contract tests/engine tests/profiles tests/server $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/hadolint Dockerfile

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv==0.13.15
