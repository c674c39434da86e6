PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/python -m pip install

.PHONY: demo test lint speed notebooks

demo: .venv/installed
	$(BIN)/middlegan demo --out build/demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal

speed: .venv/installed
	$(BIN)/python -m benchmarks.speed $(if $(DATA),--data "$(DATA)") $(if $(ONLY),--only $(ONLY)) \
		$(if $(TASKS),--tasks $(TASKS)) $(if $(CONTENDERS),--contenders $(patsubst %,'%',$(CONTENDERS)))

notebooks: .venv/installed
	$(BIN)/python notebooks/execute.py notebooks/*.ipynb

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --cache-dir build/import-linter

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --quiet --requirement requirements.txt
	$(INSTALL) --quiet --no-deps --editable .
	touch $@
