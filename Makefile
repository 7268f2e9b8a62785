# Each target first installs what it lacks. See docs/install.md.
.PHONY: build demo test lint format bench setup setup-dev configure-dev
.NOTPARALLEL:

PYTHON ?= python3
JOBS ?= $(shell scripts/jobs.sh)
VENV := .venv/bin
CXX_FILES = $(shell find src tests -name '*.cc' -o -name '*.h')

# Lets checkouts in different folders share compiled objects.
export CCACHE_BASEDIR := $(CURDIR)

build: setup
	@scripts/configure.sh
	cmake --build build -j $(JOBS) --target shardfit

demo: build
	@examples/demo/run.sh

test: lint
	cmake --build build -j $(JOBS)
ifeq ($(CI),true)
	@test -f build/libshardfit_cuda.so || { echo "error: the CUDA back end was not built" >&2; exit 1; }
endif
	ctest --test-dir build --output-on-failure --no-tests=error
	$(VENV)/python -m pytest $(PYTEST_ARGS)

lint: configure-dev
	@echo clang-format && printf '%s\n' $(CXX_FILES) | xargs -P $(JOBS) -n 16 clang-format --dry-run --Werror
	$(VENV)/ruff check .
	$(VENV)/ruff format --check .
	$(VENV)/mypy
	$(VENV)/python scripts/tidy.py --jobs $(JOBS)

format: setup-dev
	@echo clang-format && clang-format -i $(CXX_FILES)
	$(VENV)/ruff check --select I --fix .
	$(VENV)/ruff format .

bench: build
	$(VENV)/python bench/run.py $(BENCH_ARGS)

setup:
	@scripts/system_packages.sh
	@$(PYTHON) scripts/python_packages.py requirements.txt

setup-dev:
	@scripts/system_packages.sh --dev
	@$(PYTHON) scripts/python_packages.py requirements.txt requirements-dev.txt

configure-dev: setup-dev
	@scripts/configure.sh -DSHARDFIT_TESTS=ON
