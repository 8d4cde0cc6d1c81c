# Each target sets up .venv itself, on the Python that .python-version names, whatever `python3` is.
BIN := .venv/bin
UV := $(or $(shell command -v uv),.tools/uv/bin/uv)
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python
DATA ?= ../shared/data

.PHONY: serve test lint demo reproduce requirements

serve: .venv/installed
	$(BIN)/tagloom serve $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy --num-workers=2

demo: .venv/installed
	$(BIN)/python -m tagloom_training.demo

reproduce: .venv/installed-dev
	$(BIN)/python -m benchmarks.reproduce "$(DATA)" $(ARGS)

# Pins the latest releases. uv.lock would record the index that they came from, so it is not kept.
requirements: | $(UV)
	$(UV) export --quiet --upgrade --no-hashes --no-header --no-annotate --no-emit-project --no-dev --extra postgres --output-file requirements.txt
	$(UV) export --quiet --no-hashes --no-header --no-annotate --no-emit-project --all-extras --output-file requirements-dev.txt
	rm uv.lock

.venv/installed: pyproject.toml requirements.txt .python-version | $(UV)
	$(UV) venv --quiet --allow-existing --python $$(cat .python-version) .venv
	$(INSTALL) --requirements requirements.txt --editable .
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(INSTALL) --requirements requirements-dev.txt
	touch $@

.tools/uv/bin/uv:
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv
