PYTHON ?= python3
BIN := .venv/bin
TORCH_PYTHON ?= .venv-torch/bin/python
PACKAGES := -c 'import site; print(site.getsitepackages()[0])'
PYTORCH_CASES ?= build/pytorch-cases
# They start a service each, or sweep many builds.
SLOW_TESTS := tests/service/test_batches_and_saved_ops.py tests/service/test_measuring.py tests/service/test_pipelines.py \
	tests/ops/backends/test_variants.py tests/ops/passes/quantization/test_random_graphs.py \
	tests/workers/compiler/test_dynamic_models.py tests/workers/compiler/test_reproducible.py \
	tests/workers/exporters/test_openvino_integers.py tests/workers/tvm_code/test_models.py tests/workers/tvm_code/test_schedules.py \
	tests/workers/verification/test_mutation.py tests/ops/library/test_elementwise.py tests/ops/library/test_tensor_ops.py \
	tests/ops/backends/test_attention.py tests/workers/compiler/test_models.py tests/workers/compiler/test_random.py \
	tests/workers/converters/paddle/test_detection.py tests/workers/precision/test_int8.py

.PHONY: run test test-slow test-production test-devices test-pytorch test-pytorch-client install lint bench bench-gpu docs lock

run: install
	exec $(BIN)/opforge serve

test: install
	$(BIN)/pytest -n 2 --dist loadfile --ignore tests/e2e $(SLOW_TESTS:%=--ignore %)

test-slow: install
	$(BIN)/pytest -n 2 --dist loadfile $(SLOW_TESTS)

# These wait for leases and restarts, so a third process fills the gaps.
test-production: install .venv-openapi/bin/python
	$(BIN)/pytest -n 3 --dist loadfile --cluster tests/e2e/production tests/e2e/dashboard \
		tests/service/test_api.py tests/service/test_operation.py

test-devices: install
	$(BIN)/pytest -n 2 --dist loadfile tests/e2e/devices

# The cases are exported in an environment of their own, so the conversions are seen to need no torch.
test-pytorch: install $(TORCH_PYTHON) $(if $(ONLY),,test-pytorch-client)
	$(TORCH_PYTHON) -m tests.e2e.pytorch.exporting $(PYTORCH_CASES) $(if $(ONLY),'$(ONLY)')
	PYTORCH_CASES=$(PYTORCH_CASES) ONLY='$(ONLY)' $(BIN)/pytest -n 2 tests/e2e/pytorch/test_against_pytorch.py

# The client exports in the tests' own process, so that sees the packages of both environments.
test-pytorch-client: install $(TORCH_PYTHON)
	PYTHONPATH=$$($(BIN)/python $(PACKAGES)):$$($(TORCH_PYTHON) $(PACKAGES)) $(BIN)/pytest tests/e2e/pytorch/client

# This generator of clients needs an older httpx than ours.
.venv-openapi/bin/python:
	$(PYTHON) -m venv .venv-openapi
	.venv-openapi/bin/pip install --quiet 'openapi-python-client==0.29.*' || { rm -r .venv-openapi; false; }

.venv-torch/bin/python:
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/pip install --quiet 'torch==2.14.*' torchvision timm transformers expecttest \
		onnxruntime-genai onnxscript gguf || { rm -r .venv-torch; false; }

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.lock --editable .
	$(BIN)/python -m compileall -q opforge ops workers service
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Two suites make their files with torch.
bench: install $(if $(or $(filter attention decoders,$(ONLY)),$(if $(ONLY),,all)),$(TORCH_PYTHON))
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[bench]'
	TORCH_PYTHON=$(TORCH_PYTHON) $(BIN)/python -m benchmarks $(ONLY)

# ONNX Runtime's GPU build takes the place of its other one, so it has an environment of its own.
bench-gpu:
	test -x .venv-gpu/bin/pip || $(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --requirement requirements.lock --editable '.[cuda]'
	.venv-gpu/bin/pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
	.venv-gpu/bin/pip install --quiet 'onnxruntime-gpu[cuda,cudnn]'
	.venv-gpu/bin/python -m benchmarks.gpu

docs: install
	$(BIN)/python docs/node_tables.py

lock:
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		--output-file requirements.lock pyproject.toml
