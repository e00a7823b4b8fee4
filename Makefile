VENV ?= .venv
BIN := $(VENV)/bin
# The benchmarks need spaCy, which the product does not, so they have their own environment.
BENCH := .cache/bench

# The interpreter of a new environment: 3.14, for which every dependency has a wheel, or else any newer one.
# The second attempt runs outside the checkout, where .python-version cannot disable the shims of pyenv.
PRINT_EXECUTABLE := -c 'import sys; sys.exit(1) if sys.version_info < (3, 14) else print(sys.executable)'
PYTHON ?= $(shell for name in python3.14 python3 python3.15; do \
	$$name $(PRINT_EXECUTABLE) && break; (cd / && $$name $(PRINT_EXECUTABLE)) && break; done 2>/dev/null)
REQUIRE_PYTHON = "$(PYTHON)" $(PRINT_EXECUTABLE) >/dev/null 2>&1 || \
	{ echo "Python 3.14 or newer is required. Install it, or run: make PYTHON=PATH" >&2; exit 1; }

PIP_INSTALL := pip install --quiet --constraint constraints.txt
# The tests start hundreds of processes, and without cached bytecode each would compile its imports again.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest
# Tests on real servers mostly wait for I/O, so three processes are faster even on two cores.
PARALLEL := --numprocesses 3 --dist loadfile --no-loadscope-reorder
NEEDS_EXTRAS := torch or methods

.PHONY: demo install test test-unit test-extras lint check-wheel faults fuzz bench constraints

demo: install
	@$(BIN)/mentionflow demo

install: $(VENV)/installed

test: lint
	$(PYTEST) $(PARALLEL) -m "not ($(NEEDS_EXTRAS))"
	@echo "The tests marked $(NEEDS_EXTRAS) were deselected. To install those extras and run them: make test-extras"

test-unit: $(VENV)/installed-dev
	$(PYTEST) tests/unit -m "not ($(NEEDS_EXTRAS))"

test-extras: $(VENV)/installed-dev $(VENV)/installed-torch $(VENV)/spacy-model
	$(PYTEST) --numprocesses 2 --dist loadfile -m "$(NEEDS_EXTRAS)"

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/deptry worker

faults: $(VENV)/installed-dev
	$(BIN)/python -m tests.faults $(FAULTS)

fuzz: $(VENV)/installed-fuzz
	$(BIN)/python -m tests.fuzz

check-wheel:
	@$(REQUIRE_PYTHON)
	PYTHON="$(PYTHON)" .ci/check-wheel

bench: $(if $(DATA),$(BENCH)/spacy-model)
	$(if $(DATA),,$(error DATA must name the directory of the corpora: make bench DATA=DIRECTORY))
	$(BENCH)/bin/python -m benchmarks.run --data "$(DATA)"

# Pins the latest release of each dependency that pyproject.toml allows.
constraints: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --upgrade --quiet --no-annotate --python-version 3.14 \
		--python-platform x86_64-manylinux_2_28 --custom-compile-command "make constraints" --output-file constraints.txt

$(BIN)/pip $(BENCH)/bin/pip:
	@$(REQUIRE_PYTHON)
	"$(PYTHON)" -m venv $(@:/bin/pip=)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/$(PIP_INSTALL) --editable .
	@touch $@

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/$(PIP_INSTALL) --no-compile --editable '.[$*]'
	@touch $@ $(VENV)/installed

$(BENCH)/installed: pyproject.toml constraints.txt | $(BENCH)/bin/pip
	$(BENCH)/bin/$(PIP_INSTALL) --editable '.[bench]'
	@touch $@

$(VENV)/spacy-model: | $(VENV)/installed-methods
$(BENCH)/spacy-model: | $(BENCH)/installed

# spaCy's model is not on PyPI. It comes from conda-forge, or else through spaCy's downloader.
$(VENV)/spacy-model $(BENCH)/spacy-model:
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --no-deps -p "$(CURDIR)/.cache/spacy-model" -c conda-forge spacy-model-en_core_web_sm=3.8 && \
		cp -RL .cache/spacy-model/en_core_web_sm* $(@D)/lib/python3*/site-packages/; \
	else $(@D)/bin/python -m spacy download en_core_web_sm; fi
	@touch $@
