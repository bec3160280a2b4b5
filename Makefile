PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
READY = $(VENV)/.ready
OTHER_SETS = paddle26 paddleformers
INSTALL = $(@D)/bin/pip install --quiet --no-compile
# Which of the other sets' tests to run.
SELECTION = short
MARKS = not thorough
# Modules are compiled at first use and not at install, so that has to be kept.
unexport PYTHONDONTWRITEBYTECODE
# Each pytest process, also a rank's, notes here what it ran and what it skipped.
OUTCOMES = build/outcomes
export QCOMM_TEST_OUTCOMES = $(CURDIR)/$(OUTCOMES)

FAST_TESTS = tests/config tests/serialization tests/collectives/plans/test_plan.py \
	tests/codecs/test_codecs.py::test_golden_payload tests/trainer tests/test_interface.py \
	tests/test_package.py::test_private_names_stay_in_their_file tests/harness/test_imports.py \
	tests/test_on_ranks.py::test_a_few_tests_of_each_layer

.PHONY: demo environments lint test test-fast test-all test-main test-ranks clear-outcomes bench
.PHONY: test-device-ranks test-gloo-ranks

demo: $(READY)
	$(BIN)/python examples/demo.py

environments: $(READY) $(OTHER_SETS:%=$(VENV)-%/.ready)

test: test-device-ranks test-main test-gloo-ranks $(OTHER_SETS:%=test-on-%) test-on-gpu_build
	$(BIN)/python tests/helpers/outcomes.py

test-all: SELECTION = test
test-all: MARKS =
test-all: test

clear-outcomes:
	rm -rf $(OUTCOMES)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-fast: QCOMM_TEST_OUTCOMES =
test-fast: lint
	$(BIN)/pytest -q $(FAST_TESTS)

test-main: lint clear-outcomes
	$(BIN)/pytest --durations=10 -m "$(MARKS)" --ignore=tests/test_on_ranks.py

test-ranks: test-device-ranks test-gloo-ranks

# Two targets, so that two jobs of make end together. A job on the test device lacks "bool".
test-device-ranks: $(READY) clear-outcomes
	$(BIN)/pytest --durations=10 -m "$(MARKS)" -k bool tests/test_on_ranks.py

test-gloo-ranks: $(READY) clear-outcomes
	$(BIN)/pytest --durations=10 -m "$(MARKS)" -k "not bool" tests/test_on_ranks.py

test-on-%: $(VENV)-%/.ready clear-outcomes
	$(VENV)-$*/bin/pytest -k $(SELECTION) tests/paddle_compat/version_sets/test_$*.py

bench: $(READY)
	$(BIN)/python benchmarks/speed/trainer_step.py --job sharded
	$(BIN)/python benchmarks/speed/trainer_step.py --job data-parallel
	$(BIN)/python benchmarks/speed/kernels.py
	$(BIN)/python benchmarks/speed/paddle_ops.py
	$(BIN)/python benchmarks/speed/weight_kernels.py
	$(BIN)/python benchmarks/speed/weight_ops.py
	$(BIN)/python benchmarks/speed/all_reduce.py
	$(BIN)/python benchmarks/speed/activations.py
	$(BIN)/python benchmarks/speed/overlap.py
	$(BIN)/python benchmarks/speed/hosts.py
	$(BIN)/python benchmarks/speed/host_cost.py
	$(BIN)/python benchmarks/speed/profile_accuracy.py

$(READY): PACKAGES = -r requirements-dev.txt -e ".[cpu,cuda,paddlenlp,plot]"
$(READY): requirements-dev.txt
$(VENV)-paddle26/.ready: PACKAGES = hypothesis pytest -r tests/paddle_compat/version_sets/paddle26.txt -e ".[cuda]"
$(VENV)-paddle26/.ready: tests/paddle_compat/version_sets/paddle26.txt
$(VENV)-paddleformers/.ready: PACKAGES = hypothesis pytest paddlepaddle==3.3.1 -e ".[paddleformers]"
# Only the package's source is read there, to compare it with the names in Paddle's GPU build.
$(VENV)-gpu_build/.ready: PACKAGES = hypothesis pytest paddlepaddle-gpu==2.6.2 "numpy<2" "protobuf<6" setuptools

$(READY) $(OTHER_SETS:%=$(VENV)-%/.ready) $(VENV)-gpu_build/.ready: setup.py
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 9) <= sys.version_info < (3, 13) else "PaddleNLP needs Python 3.9 to 3.12. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(@D)
	@echo "Installing Paddle into $(@D). This takes a minute or two, once."
	$(INSTALL) $(PACKAGES)
	touch $@
