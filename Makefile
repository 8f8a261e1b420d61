PYTHON ?= python3
BIN := .venv/bin
# Without bytecode, each start of kiln or of a test worker takes twice as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: rocm cuda cpu test test-unit test-slow test-dagger proof proof-rocm benchmark lint up down requirements golden reference s3-server tools

# The main job, on the stack that needs package mirrors only. Pass options as ARGS="--push ...".
rocm cuda cpu: up
	$(BIN)/kiln build $@ --stack debian $(ARGS)

# A build leaves a core idle for much of its time, so there is one more worker than there are cores.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count() + 1, 8))')

test: up s3-server tools
	$(BIN)/pytest -n $(WORKERS) -m "not slow and not proof" $(ARGS)

test-unit: tools
	$(BIN)/pytest -n $(WORKERS) -m "not slow and not proof and not s3 and not installers" tests/unit $(ARGS)

test-slow: up s3-server tools
	$(BIN)/pytest -m slow $(ARGS)

test-dagger: up s3-server tools
	$(BIN)/pytest -n $(WORKERS) -m "dagger and not proof" --require-dagger $(ARGS)

proof: up
	$(BIN)/pytest -m proof $(ARGS)

proof-rocm: s3-server
	$(BIN)/python tests/rocm_source/set_up.py $(ARGS)

benchmark: s3-server
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

up: .venv/installed
	$(BIN)/kiln host up

down: .venv/installed
	$(BIN)/kiln host down

# Where this finds no way to get one, the tests end by saying that S3 was not tested.
s3-server: .venv/installed
	@test -x .venv/seaweedfs/bin/weed || command -v weed >/dev/null || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/seaweedfs" --channel conda-forge seaweedfs=4.18

# The same holds for the tests that need one of these.
tools: .venv/installed
	@test -x .venv/tools/bin/jq || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/tools" --channel conda-forge \
			actionlint=1.7.12 cosign=3.0.4 jq=1.8.1 syft=1.44.0

requirements: .venv/installed
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes \
		--no-header --no-annotate --output-file requirements/dev.txt pyproject.toml requirements/dev.in

# Records new keys. It refuses new bytes under an old key.
golden: up
	KILN_UPDATE_GOLDEN=1 $(BIN)/pytest -k "golden and not dagger" tests/unit/plan/test_keys.py tests/containers/execute/test_golden_build.py

reference: .venv/installed
	$(BIN)/python -m kiln.stack.schema > docs/stack-reference.md
	$(BIN)/python -m kiln.cli.reference > docs/commands.md
	$(BIN)/kiln schema > kiln.schema.json
	$(BIN)/kiln pipeline github --stack kiln.ci.yaml > .github/workflows/kiln.yml
	$(BIN)/kiln pipeline github --stack kiln.ci.yaml --retry > .github/workflows/kiln-retry.yml

.venv/installed: pyproject.toml requirements/dev.txt
	@PYTHON="$(PYTHON)" sh requirements/make-venv.sh
	$(BIN)/pip install --quiet --require-hashes --no-deps --requirement requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@
