PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint test-compose test-gpu proto constraints

install: .venv/installed

# pip's own settings apply. deploy/cpu-torch says where torch comes from.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	deploy/cpu-torch $(BIN)/python
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/fedward demo $(STUDY) --out runs/demo-$$(date +%Y%m%d-%H%M%S) $(if $(ROUNDS),--rounds $(ROUNDS))

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-compose: install
	$(BIN)/python -m pytest tests/compose -o addopts=

test-gpu: install
	$(BIN)/python -m pytest tests/gpu/check_device.py --verbose
	$(BIN)/python benchmarks/device.py

proto: install
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto proto/fedward_proto/payloads.proto

# Pin what is installed. torch picks its own GPU libraries.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | grep -v -E '^(nvidia-|cuda-|triton)' | sed 's/+cpu$$//' > constraints.txt
