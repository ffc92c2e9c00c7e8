# Each target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/bin
export AWS_EC2_METADATA_DISABLED := true

.PHONY: demo test test-slow test-versions lint proto bench bench-passes image-check wheels constraints compiled

demo: .venv/extra-server
	$(BIN)/batchwire demo

# Nearly every test in these starts processes of its own, so `make test` leaves them to `make test-slow`.
PROCESS_TESTS := tests/cli tests/python tests/safety tests/service tests/teams

test: .venv/extra-test compiled
	$(BIN)/pytest -q -n 3 --dist loadfile -m "not slow" $(PROCESS_TESTS:%=--ignore=%)

test-slow: .venv/extra-test-slow compiled
	$(BIN)/pytest -q -n 3 --dist loadfile -m "not slow" $(PROCESS_TESTS)
	$(BIN)/pytest -q -n 3 --dist loadfile -m slow

# The oldest dependencies that pyproject.toml allows, and the newest Python.
test-versions: $(BIN)/python
	PYTHON=$(BIN)/python scripts/test_versions.sh

lint: .venv/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

proto: .venv/extra-lint
	scripts/generate_proto.sh

# The cold passes, and then the comparison with other loaders. With ARGS, only that comparison.
bench: .venv/extra-bench $(if $(ARGS),,bench-passes)
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench-passes: .venv/extra-bench
	$(BIN)/python -m benchmarks.passes $(ARGS)

image-check: .venv/extra-server
	scripts/check_image.sh

# A manylinux wheel in dist/, with the compiled modules and libjpeg-turbo inside.
wheels: $(BIN)/python
	PYTHON=$(BIN)/python scripts/build_wheel.sh

# Pins the newest versions that pyproject.toml allows.
constraints:
	scripts/freeze.sh

# The tests start thousands of processes. Under $PYTHONDONTWRITEBYTECODE each would compile the source anew.
compiled: | $(BIN)/python
	@$(BIN)/python -m compileall -q client server tests/support

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Batchwire needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv .venv

.venv/extra-%: pyproject.toml constraints.txt $(shell find server -name '*.c') | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	@touch $@
