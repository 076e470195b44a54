# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint soak

run: .venv/ready
	$(BIN)/shmvec bench CartPole-v1 --num-envs 64

test: .venv/ready
	$(BIN)/pytest -q --ignore=tests/frameworks

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: .venv/ready
	$(BIN)/python -m tests.stress.soak

.venv/ready: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[test,lint]'
	touch $@
