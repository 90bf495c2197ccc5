# Every target sets up .venv first. ARGS is passed on: make test ARGS="-k engines".

PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$name && break; done)
BIN := $(CURDIR)/.venv/bin
PIP := "$(BIN)/python" -m pip --quiet --disable-pip-version-check
# A worker takes a whole file at a time, in the order that tests/parallel.py gives.
PARALLEL := --numprocesses auto --dist loadfile --no-loadscope-reorder --max-worker-restart 0

.PHONY: demo test lint servers simulate chaos bench

demo: .venv/.installed
	"$(BIN)/fairlane" demo $(ARGS)

test: .venv/.installed-dev
	"$(BIN)/python" -m pytest $(PARALLEL) $(or $(ARGS),-m "not slow")

# mypy and import-linter cannot follow the folder mapping in pyproject.toml, so they check an
# installed copy.
lint: .venv/.installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	rm -rf build/lib build/typed
	$(PIP) install --no-deps --no-compile --target build/typed .
	cd build/typed && "$(BIN)/mypy" --strict --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache -p fairlane
	cd build/typed && "$(BIN)/lint-imports" --no-cache --no-logo ../../pyproject.toml

servers: .venv/.installed-dev
	"$(BIN)/python" -m tests.servers $(ARGS)

simulate: .venv/.installed-dev
	"$(BIN)/python" -m tests.simulation $(ARGS)

chaos: .venv/.installed-dev
	"$(BIN)/python" -m tests.chaos $(ARGS)

bench: .venv/.installed-bench
	"$(BIN)/python" -m benchmarks $(ARGS)

.venv/.created:
	@test -n "$(PYTHON)" || { echo "Fairlane needs Python 3.11 or later: make PYTHON=/path/to/python" >&2; exit 1; }
	"$(PYTHON)" -m venv .venv
	@touch $@

.venv/.installed: .venv/.created pyproject.toml constraints.txt
	@echo "Installing Fairlane into .venv"
	$(PIP) install --constraint constraints.txt --editable .
	@touch $@

.venv/.installed-dev: .venv/.created pyproject.toml constraints.txt
	@echo "Installing Fairlane and its development tools into .venv"
	$(PIP) install --constraint constraints.txt --editable ".[dev]"
	@touch .venv/.installed $@

.venv/.installed-bench: .venv/.installed-dev
	@echo "Installing the benchmarks' peers into .venv"
	$(PIP) install --constraint constraints.txt --editable ".[bench]"
	@touch $@
