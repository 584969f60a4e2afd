PYTHON ?= python3
BIN := .venv/bin
PYTEST = $(BIN)/pytest -n 2 --dist loadgroup $(ARGS)
READING_TESTS := tests/test_values.py tests/test_rows.py tests/test_verify.py tests/test_retention.py
MAIN_TESTS := $(READING_TESTS) tests/test_faults.py tests/test_schema_changes.py tests/test_query.py tests/test_erase.py
SHARDED_TESTS := tests/test_backups.py tests/test_closes.py tests/test_history.py tests/test_metrics.py tests/test_modelling.py \
	tests/test_proofs.py
WIRE := orchestration/trueup/postgres
SECONDS_OF_FUZZING ?= 3600
ENGINES ?= 25.8 26.3 newest
POSTGRES ?= 14 16 17 18

.PHONY: install demo test test-all lint lint-page chaos fuzz soak test-demo test-install test-jdbc test-cluster test-engines test-kafka test-managed test-server bench reference pins

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt $(WIRE)/wire.c $(WIRE)/wire.h
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14) and "Trueup needs Python 3.11, 3.12 or 3.13. Try: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --compile-bytecode --reinstall-package trueup --python .venv --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q orchestration
	touch $@

demo: install
	$(BIN)/trueup demo

test: install
	$(PYTEST)

test-all: install
	$(BIN)/pytest -n 2 --dist loadgroup -m 'not soak and not install and not jdbc and not kafka and not live' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/sqlfluff lint dbt_project/models

# The page's script. Only this needs Node.
lint-page:
	npx --yes --package typescript@5.9.3 tsc
	npx --yes @biomejs/biome@2.6.12 ci --error-on-warnings

chaos: install
	PYTHONPATH=tests $(BIN)/python -m chaos $(ARGS)

fuzz:
	mkdir -p build
	$(CC) -O1 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all -I $(WIRE) \
		-o build/fuzz tests/fuzz.c $(WIRE)/wire.c
	build/fuzz $(SECONDS_OF_FUZZING) $(SEED)

soak: install
	$(BIN)/pytest -m soak -s $(ARGS)

test-demo: install
	$(BIN)/pytest -m 'live or demo' $(ARGS)

test-install: install
	$(BIN)/pytest -m install

test-jdbc: install
	$(BIN)/pytest -m jdbc

test-cluster: install
	TRUEUP_TEST_CLUSTER=main $(PYTEST) $(MAIN_TESTS) $(SHARDED_TESTS)
	$(PYTEST) -m '' tests/test_cluster.py tests/test_replicated.py

test-engines: install
	for engine in $(ENGINES); do TRUEUP_TEST_ENGINE=$$engine $(PYTEST) $(MAIN_TESTS) || exit; done

test-kafka: install
	$(BIN)/pytest tests/real_kafka -m kafka $(ARGS)

test-managed: install
	for version in $(POSTGRES); do TRUEUP_POSTGRES_VERSION=$$version TRUEUP_TEST_MANAGED=1 $(PYTEST) $(READING_TESTS) || exit; done

test-server: install
	@test -n "$$TRUEUP_TEST_CLICKHOUSE_URL" || { echo "Set TRUEUP_TEST_CLICKHOUSE_URL=http://user:password@host:8123"; exit 2; }
	$(PYTEST) $(MAIN_TESTS)

reference: install
	$(BIN)/python docs/make_reference.py > docs/reference.md
	$(BIN)/python docs/make_api.py > docs/python.md

bench: install
	$(BIN)/python benchmarks/run.py $(ARGS)

# Resolve again within pyproject.toml's bounds.
pins: install
	$(BIN)/uv pip compile --quiet --upgrade --python-version 3.11 --extra dev --no-annotate --no-header pyproject.toml -o constraints.txt
