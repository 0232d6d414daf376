# Each target sets up what it needs, in a virtual environment of its own.
# Paddle has no build for a Python after 3.13. uv finds that version, or downloads it.
PYTHON_VERSION ?= 3.13
VENV ?= .venv
PADDLE ?= paddlepaddle==3.3.1
EXTRAS ?= cpu,test,dev
BIN = $(VENV)/bin
export GLOG_minloglevel ?= 2
# The tests start hundreds of processes, each of which would compile optest anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-slow demo triton sweep lint test-paddle-2.6 test-newest-python test-install benchmarks

$(VENV)/installed: setup.cfg
	bash scripts/create_environment.sh $(VENV) $(PYTHON_VERSION) $(PADDLE) --editable '.[$(EXTRAS)]'
	touch $@

PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 4 \
	--dist worksteal --disable-warnings --junitxml build/junit/$@$(subst /,-,$(VENV)).xml
# These start many processes or a compiler, or run hundreds of checks, and take minutes.
SLOW_TESTS = tests/api/test_op.py tests/backends/test_contract.py tests/isolation/test_user_state.py \
	tests/devices/test_stand_ins.py tests/backends/paddle/test_device.py \
	tests/backends/paddle/test_custom_ops.py tests/backends/test_compiled_functions.py \
	tests/backends/test_settings.py tests/backends/test_warning_filter.py \
	tests/integration/test_ci_output.py tests/integration/test_docs.py \
	tests/integration/test_injected_errors.py tests/isolation/test_containment.py \
	tests/sweep/test_cluster_loss.py tests/sweep/test_frameworks.py tests/sweep/test_recording.py \
	tests/sweep/test_resuming.py tests/sweep/test_running.py tests/sweep/test_superseding.py

test: $(VENV)/installed
	$(PYTEST) $(addprefix --ignore=,$(SLOW_TESTS)) tests

test-slow: $(VENV)/installed
	$(PYTEST) $(SLOW_TESTS)

demo: $(VENV)/installed
	rm -rf build/demo
	OPTEST_RESULTS=build/demo/results $(BIN)/python -m xmlrunner discover \
		--start-directory examples --top-level-directory . --output build/demo/xml
	OPTEST_RESULTS=build/demo/results $(BIN)/python -m pytest --quiet examples/test_one_call.py \
		--junitxml build/demo/xml/one_call.xml
	$(BIN)/optest report build/demo/results --rows 10 --html build/demo/report.html

# Triton is 1 GB, so it is kept apart. Without a GPU, its interpreter runs the kernels.
$(VENV)/triton: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps --target $@ triton

triton: $(VENV)/triton
	PYTHONPATH=$< $(BIN)/python -m unittest examples.triton_softmax

sweep: $(VENV)/installed
	$(BIN)/python -m unittest examples.edge_sweep

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The newest GPU build on PyPI. It needs no driver.
test-paddle-2.6:
	$(MAKE) test test-slow VENV=.venv-2.6 PYTHON_VERSION=3.12 PADDLE=paddlepaddle-gpu==2.6.2 \
		EXTRAS=gpu,test

# Everything but Paddle.
test-newest-python:
	$(MAKE) test test-slow VENV=.venv-3.15 PYTHON_VERSION=3.15 PADDLE= EXTRAS=torch,jax,dask,test

# From a wheel and from the last commit, away from this checkout.
test-install: $(VENV)/installed
	bash tests/install.sh $(VENV)

benchmarks: $(VENV)/installed
	for name in comparing gradients overhead timers scale verdicts kernels resolution \
		torch_operators edge_cases gate reporting sweeping; do \
		$(BIN)/python -m tests.benchmarks.$$name || exit; done
