# The Python that .python-version names: egglog has no build for a newer one.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: example test lint bench

example: .venv/base
	$(BIN)/eqsat-hlo optimize examples/attention.mlir --target xla-cpu --verify

# The tests start Python hundreds of times, so it must be free to keep what it compiles.
test: .venv/dev
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev
	$(BIN)/python -m bench.run $(ARGS)

$(BIN)/pip:
	@command -v $(PYTHON) >/dev/null || { echo "$(PYTHON) was not found: run make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[jax]'
	touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -e '.[dev]'
	touch $@
