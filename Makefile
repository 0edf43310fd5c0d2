PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PROTOC = $(BIN)/python -m grpc_tools.protoc -Innhal/protos=protos

.PHONY: demo test conformance lint format protos lock

demo: $(READY)  ## Start a server and classify handwritten digits through it
	$(BIN)/nnhal demo

test: $(READY)  ## Run the tests
	$(BIN)/pytest -q -n auto --maxprocesses 4

conformance: CASES = $(or $(NNHAL_TEST_DATA),../shared)/conformance
conformance: $(READY)  ## Run Android's vendor suite on both engines, with fed and constant inputs, and a tenth of it in every mode
	$(BIN)/nnhal conformance $(CASES) --modes run,constant-inputs
	$(BIN)/nnhal conformance $(CASES) --modes run,constant-inputs --reference-kernels
	$(BIN)/nnhal conformance $(CASES) --modes all --sample 0.1 --seed 1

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

.PHONY: test-onnx
test-onnx: $(READY)  ## Run all of ONNX's node tests, and MiniLM (a 90 MB download), through a server
	$(BIN)/pytest -q -m slow tests/server/kernels/test_onnx_suite.py

.PHONY: test-litert
test-litert: $(READY)  ## Try thousands of damaged .tflite files, random operands and random lowerings
	$(BIN)/pytest -q -m slow tests/hal/tflite tests/server/kernels/litert

.PHONY: test-batching
test-batching: $(READY)  ## Compare stacked and single runs of random graphs, both operator suites and MiniLM
	$(BIN)/pytest -q -m slow tests/server/kernels/batching

.PHONY: operators
operators: $(READY)  ## Regenerate docs/operators.md
	$(BIN)/python -m docs.operator_reference > docs/operators.md

.PHONY: bench
bench: $(READY)  ## Race Triton, which is installed in benchmarks/.peers; BENCH="--only kws" runs a part again
	$(BIN)/python -m benchmarks.race $(BENCH)

.PHONY: interop
interop: $(READY)  ## Test perf_analyzer, grpcurl and the Node.js example against a server; needs npm and grpcurl
	cd examples/node && npm install --no-audit --no-fund
	$(BIN)/pytest -q -m slow tests/test_interop.py

lock:  ## Resolve pyproject.toml into requirements.lock
	$(BIN)/uv pip compile -q pyproject.toml --group dev --universal --python-version 3.11 \
		--no-header --no-annotate -o requirements.lock

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $$(grep '^uv==' requirements.lock)

$(READY): pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode -r requirements.lock -e .
	touch $@

# Slow checks of the server. They are described in docs/limits.md, docs/operations.md and docs/deployment.md.
.PHONY: fuzz soak replicas container
BASE ?= localhost/nnhal-base

fuzz: $(READY)  ## Send a server 20,000 mutated models, requests and EV commands
	$(BIN)/pytest -q -m slow tests/server/test_mutated_input.py

soak: $(READY)  ## Run a million executions, kill engines at random, and kill 100 servers while they write their cache
	$(BIN)/pytest -qs -m slow tests/server/test_soak.py tests/server/test_chaos.py tests/server/test_dead_clients.py tests/server/test_neighbourliness.py tests/server/device/test_disk_cache.py

replicas: $(READY)  ## Restart and kill replicas behind HAProxy, under load
	$(BIN)/pytest -qs -m slow tests/deploy/test_replicas.py

container: $(READY)  ## Build the image, run it under limits, and validate the manifests
	[ $(BASE) != localhost/nnhal-base ] || podman image exists $(BASE) || deploy/debian-base.sh
	buildah bud --isolation chroot --format docker --layers --build-arg BASE=$(BASE) -f deploy/Dockerfile -t localhost/nnhal .
	$(BIN)/pytest -qs -m slow tests/deploy/test_container.py
