# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
ALL := .venv-all/bin
DING := .venv-ding/bin
C_FILES := $(wildcard shmvec/_engine/core/*.[ch])
CORE := setup.py shmvec/_engine/core/words.py $(C_FILES)
TORCH := torch==2.13.0
# Most of the frameworks' files are never imported.
INSTALL := pip install -q --no-compile
# With a skipped framework as a failure, and on loopback alone, for Ray's sake.
STRICT := SHMVEC_NO_SKIPS=1 $(ALL)/python -m tools.isolated
FRAMEWORK_TESTS := tests/adapters --ignore=tests/adapters/test_ding.py
# These do not depend on the core, and so do not run again on the twin.
NOT_CORE := tests/engine/test_libraries.py tests/engine/test_listed.py tests/snapshot/test_code.py
CORE_TESTS := tests/engine tests/vector tests/snapshot
OTHER_TESTS := tests/bench tests/docs tests/features tests/formats tests/stress
IN_PAIRS = $(MAKE) -j2 --output-sync --no-print-directory

# Tests start many interpreters, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-twin test-sanitized test-all test-release lint soak bench bench-bars
.PHONY: quick-core quick-rest twin-core frameworks slow slow-alone ding

run: .venv/ready
	$(BIN)/shmvec bench CartPole-v1 --num-envs 64

test: .venv/ready
	$(IN_PAIRS) quick-core quick-rest
	$(BIN)/pytest -q -m 'alone and not slow' --ignore=tests/adapters

quick-core:
	$(BIN)/pytest -q -m 'not alone and not slow' $(CORE_TESTS)

quick-rest:
	$(BIN)/pytest -q -m 'not alone and not slow' $(OTHER_TESTS)

test-twin: .venv/ready
	SHMVEC_PURE=1 $(MAKE) --no-print-directory test

twin-core:
	SHMVEC_PURE=1 $(BIN)/pytest -q -m 'not alone and not slow' $(CORE_TESTS) $(NOT_CORE:%=--ignore=%)

test-sanitized: .venv/ready
	$(BIN)/python -m tools.sanitized

# All that `make test` leaves out.
test-all: .venv/ready .venv-all/ready .venv-ding/ready
	$(IN_PAIRS) frameworks slow ding
	$(MAKE) --no-print-directory slow-alone

slow-alone:
	$(BIN)/pytest -q -m 'alone and slow' --ignore=tests/adapters
	$(STRICT) $(ALL)/pytest -q -m alone $(FRAMEWORK_TESTS)

frameworks:
	$(STRICT) $(ALL)/pytest -q -m 'not alone' $(FRAMEWORK_TESTS)

slow:
	$(BIN)/pytest -q -m 'slow and not alone' --ignore=tests/adapters

ding:
	$(STRICT) $(DING)/pytest -q tests/adapters/test_ding.py
	$(STRICT) $(DING)/pytest -q tests/adapters/test_listed.py -k test_ding

test-release: .venv/ready
	$(BIN)/python -m tools.release

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror $(C_FILES)
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

soak: .venv/ready
	$(BIN)/python -m tools.soak

bench: .venv-all/ready
	$(ALL)/python -m benchmarks.run

bench-bars: .venv-all/ready
	$(STRICT) $(ALL)/pytest -q benchmarks --benchmark-quiet --timeout=600

# Each editable install compiles the core in place. An old one must not outlive a failed build.
.venv/ready: setup.cfg $(CORE)
	rm -f shmvec/_engine/core/compiled*.so
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[test,lint]' build
	touch $@

.venv-all/ready: setup.cfg $(CORE)
	$(PYTHON) -m venv .venv-all
	$(ALL)/$(INSTALL) $(TORCH)
	$(ALL)/$(INSTALL) $(TORCH) -e '.[frameworks]'
	touch $@

# DI-engine needs numpy 1, and pins a setuptools that torch refuses.
.venv-ding/ready: setup.cfg tests/adapters/ding-requirements.txt
	$(PYTHON) -m venv .venv-ding
	$(DING)/$(INSTALL) $(TORCH) 'numpy==1.26.*'
	$(DING)/$(INSTALL) --no-deps DI-engine==0.5.3
	$(DING)/$(INSTALL) --no-warn-conflicts -r tests/adapters/ding-requirements.txt -e '.[atari]'
	touch $@
