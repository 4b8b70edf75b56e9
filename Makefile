PYTHON ?= python3
BIN := .venv/bin

.PHONY: drill test check bench bookstore compatibility soak

drill: .venv/.drill
	$(BIN)/ridethrough drill

test: .venv/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 6 --dist worksteal $(ARGS)

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.bench
	$(BIN)/python benchmarks/throughput.py $(ARGS)
	$(BIN)/python benchmarks/frameworks.py $(ARGS)
	$(BIN)/python benchmarks/floor.py $(ARGS)
	$(BIN)/python benchmarks/bulk.py $(ARGS)
	$(BIN)/python benchmarks/peers.py $(ARGS)
	$(BIN)/python benchmarks/recovery.py $(ARGS)

compatibility: .venv/.dev
	$(BIN)/python compatibility/run.py $(ARGS)

bookstore: .venv/.dev
	$(BIN)/python examples/bookstore/run.py $(ARGS)

soak: .venv/.drill
	$(BIN)/ridethrough soak $(ARGS)

# One stamp for each extra, renewed when the dependencies change.
.venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
