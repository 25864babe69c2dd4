EXTRA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cu13 || echo cpu)
# What some tests drive the fleet with. They are skipped without it.
CLIENTS := $(if $(filter cpu,$(EXTRA)),--group clients) $(if $(shell command -v cc),--extra gym)
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: install run test contract lint

install: $(UV)
	$(UV) sync --quiet --inexact --extra $(EXTRA)

run: install
	$(BIN)/fleet run configs/local.yaml $(ARGS)

test: $(UV)
	$(UV) sync --quiet --extra $(EXTRA) $(CLIENTS)
	$(BIN)/pytest $(ARGS)

# Our use of vLLM, against the makers' 0.35 wheel in a second environment. It needs no GPU.
contract: $(UV)
	UV_PROJECT_ENVIRONMENT=.venv-cu13 $(UV) sync --quiet --extra cu13
	VLLM_TARGET_DEVICE=cpu .venv-cu13/bin/pytest -m contract tests/engine tests/server $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/hadolint Dockerfile

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv==0.13.15
