PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo quick test lint docs chaos bench matrix upstream adopt
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	@$(BIN)/python example_project/demo.py $(ARGS)

# On SQLite and Redis alone. `make test` also has these tests on the other databases.
quick: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not slow and not long' -k 'not postgresql and not mariadb' $(ARGS)

# More processes than cores, since these tests mostly wait.
test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 4 --dist loadfile $(ARGS)

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

chaos: $(VENV)/.has-test
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

matrix: $(VENV)/.has-test
	$(BIN)/python -m tests.matrix $(ARGS)

upstream: $(VENV)/.has-upstream
	$(BIN)/python -m tests.upstream $(ARGS)

adopt: $(VENV)/.has-test
	$(BIN)/python -m tests.adopt $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs one of the dependency groups in pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --editable '.[django,prometheus]' --group $*
	$(if $(filter test bench,$*),$(BIN)/python -m pip install --quiet --no-deps --group older)
	@touch $@
