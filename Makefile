PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PROTOC = $(BIN)/python -m grpc_tools.protoc -Innhal/protos=protos

.PHONY: demo test lint format protos lock

demo: $(READY)  ## Start a server and classify handwritten digits through it
	$(BIN)/nnhal demo

test: $(READY)  ## Run the tests
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: $(READY)  ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

protos: $(READY)  ## Regenerate the Python code of protos/
	$(PROTOC) --python_out=.typing --pyi_out=.typing --grpc_python_out=.typing protos/*/*.proto
	perl -pi -e 's/_descriptor_pool.Default/_descriptor_pool.DescriptorPool/' protos/kserve/*_pb2.py

lock:  ## Resolve pyproject.toml into requirements.lock
	$(BIN)/uv pip compile -q pyproject.toml --group dev --universal --python-version 3.11 \
		--no-header --no-annotate -o requirements.lock

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $$(grep '^uv==' requirements.lock)

$(READY): pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode -r requirements.lock -e .
	touch $@
