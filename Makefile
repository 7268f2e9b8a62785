# Each target first installs what it lacks. See docs/install.md.
.PHONY: build demo test lint format bench wheel install fuzz tsan gpu-check setup setup-dev configure-dev
.NOTPARALLEL:

PYTHON ?= python3
JOBS ?= $(shell scripts/jobs.sh)
PREFIX ?= $(HOME)/.local
FUZZ_SECONDS ?= 300
VENV := .venv/bin
CXX_FILES = $(shell find fuzz src tests -name '*.cc' -o -name '*.h')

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
	@scripts/wheel.sh
	$(VENV)/python -m pytest -n $(JOBS) --dist loadfile $(PYTEST_ARGS)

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

wheel: configure-dev
	@scripts/wheel.sh

install: build
	cmake --install build --prefix $(PREFIX)

fuzz: setup-dev
	@scripts/system_packages.sh --fuzz
	@CC=clang-22 CXX=clang++-22 cmake -S . -B build/fuzz -G Ninja -DSHARDFIT_FUZZ=ON -DSHARDFIT_WERROR=OFF >/dev/null
	cmake --build build/fuzz -j $(JOBS)
	$(VENV)/python fuzz/seeds.py build/fuzz/corpus
	@scripts/fuzz.sh $(FUZZ_SECONDS) $(FUZZ_TARGETS)

tsan: setup-dev
	@SHARDFIT_BUILD=build/tsan scripts/configure.sh -DSHARDFIT_TESTS=ON -DCMAKE_CXX_FLAGS="-fsanitize=thread -g1"
	cmake --build build/tsan -j $(JOBS) --target device_test
	TSAN_OPTIONS=halt_on_error=1 RC_PARAMS=seed=1 build/tsan/tests/cpp/device_test --gtest_brief=1 --gtest_repeat=3

gpu-check: configure-dev
	cmake --build build -j $(JOBS) --target shardfit ops_test op_times
	$(VENV)/python bench/gpu_check/pack.py build build/gpu-check

setup:
	@scripts/system_packages.sh
	@$(PYTHON) scripts/python_packages.py requirements.txt

setup-dev:
	@scripts/system_packages.sh --dev
	@$(PYTHON) scripts/python_packages.py requirements.txt requirements-dev.txt

configure-dev: setup-dev
	@scripts/configure.sh -DSHARDFIT_TESTS=ON
