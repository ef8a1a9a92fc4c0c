PYTHON ?= python3
BIN := .venv/bin
PRODUCT := .venv/.product
TOOLS := .venv/.tools

.PHONY: install demo test test-gpu test-vllm lint benchmark ablation

install: $(TOOLS)

# pip would compile on one core, and also the libraries' own tests.
$(PRODUCT) $(TOOLS): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.$(EXTRAS)'
	-$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests?/' .venv/lib src
	touch $(PRODUCT) $@

$(TOOLS): EXTRAS := [dev]

# The same question twice: on one coarse tile, and with a closer look.
DEMO := $(BIN)/tvc ask examples/receipts/1.png "What is the total?" --model HuggingFaceTB/SmolVLM-256M-Instruct
demo: $(PRODUCT)
	@echo "The receipt's total is 220.79. First the model sees it once, coarsely:"
	$(DEMO) --policy none,budget=64
	@echo "Now it also gets three crops of where it was reading, each given as left/top/right/bottom:"
	$(DEMO) --policy zoom

# Each of the two processes has a core, and threads that spin while they wait would starve the other.
test: install
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 2 --dist loadfile

test-gpu: install
	TVC_TEST_GPU=1 $(BIN)/pytest -q tests/engine/test_cuda_path.py tests/engine/test_gpu_jobs.py

test-vllm: install
	@test -n "$(URL)" || { echo "Name the server: make test-vllm URL=http://localhost:8000/v1"; exit 2; }
	TVC_TEST_VLLM="$(URL)" $(BIN)/pytest -q tests/inference/test_live_vllm.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmark: install
	$(BIN)/python benchmarks/peers.py

ablation: $(PRODUCT)
	$(BIN)/python experiments/ablation.py $(ARGS)
