# CMake does the building. docs/reference/building.md describes each target and variable.
BUILD ?= build
VENV ?= .venv
PREFIX ?= /usr/local
FUZZ_SECONDS ?= 60
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

# Homebrew keeps clang-tidy off the path.
export PATH := $(PATH):/opt/homebrew/opt/llvm/bin:/usr/local/opt/llvm/bin
# Apple's make would start simple commands itself, and look for them in the old path.
SHELL := /usr/bin/env sh

configure = cmake -S . --log-level=WARNING $(CMAKE_FLAGS) -B
compile = MAKEFLAGS=-s cmake --build
# The full tests have an environment of their own, unless VENV names one.
ALL_VENV = $(if $(filter .venv,$(VENV)),.venv-all,$(VENV))
pytest = -m pytest -n $(JOBS) --maxprocesses 4 --dist loadfile $(PYTEST_FLAGS)
sources = $(shell find $(wildcard include src tests examples bench scripts python) -name '$(1)')

# The full tests and the lint take in the build for Arm wherever `make cross` has its tools.
can_cross := $(shell { [ `uname -m` = x86_64 ] && command -v apt-get && scripts/packages.sh check cross; } \
    >/dev/null 2>&1 && echo yes)

.PHONY: all setup ggml demo checks check-machine carry test-build test test-full test-all lint format sanitize-build sanitize sanitize-server races quick-races races-build fuzz cross macos install package wheel clean python python-all cross-setup
.NOTPARALLEL:

all:
	@scripts/packages.sh check build
	$(configure) $(BUILD)
	$(compile) $(BUILD) -j $(JOBS) --target yoke_installed

setup:
	@scripts/packages.sh install build rdma gpu

ggml:
	@scripts/ggml.sh $(CURDIR)/.ggml

# These need no Python packages, so that anyone can run them.
checks: ggml
	@scripts/packages.sh install build python test
	$(configure) $(BUILD) -DYOKE_TESTS=ON -DYOKE_WERROR=OFF
	$(compile) $(BUILD) -j $(JOBS) --target machine_checks

check-machine: checks
	YOKE_BUILD=$(BUILD) python3 bench/check_machine.py $(if $(DEVICE),--device $(DEVICE))

carry: checks
	python3 scripts/carry.py $(BUILD) $(BUILD)/carry $(CARRY_LIBRARIES)

demo: setup all
	$(BUILD)/yoke generate --model HuggingFaceTB/SmolLM2-360M-Instruct \
	    --quantize nvfp4 --quantize-except embed_tokens=affine8 --ranks 2 \
	    --prompt 'Hello! Why is the sky blue? Please answer in a few sentences.'

test-build: ggml
	@scripts/packages.sh install build test
	$(configure) $(BUILD) -DYOKE_TESTS=ON -DYOKE_WERROR=ON
	$(compile) $(BUILD) -j $(JOBS)

test: python test-build
	ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure --no-tests=error
	YOKE_BUILD=$(BUILD) $(VENV)/bin/python $(pytest) -m 'not full'

test-full: python-all test-build $(if $(can_cross),cross)
	@scripts/packages.sh install vulkan metal shells ninja
	YOKE_BUILD=$(BUILD) $(ALL_VENV)/bin/python $(pytest) -m full

test-all: python-all test test-full

sanitize-build:
	@scripts/packages.sh install build test sanitize
	$(configure) $(BUILD)/sanitize -DYOKE_TESTS=ON -DYOKE_SANITIZE=address,undefined
	$(compile) $(BUILD)/sanitize -j $(JOBS) --target unit_tests yoke_program

sanitize: sanitize-build
	ctest --test-dir $(BUILD)/sanitize -j $(JOBS) --output-on-failure --no-tests=error

sanitize-server: export ASAN_OPTIONS = abort_on_error=1
sanitize-server: python-all sanitize-build
	YOKE_BUILD=$(BUILD)/sanitize $(ALL_VENV)/bin/python $(pytest) tests/server

# The thread sanitizer cannot start where the kernel spreads addresses widely.
races quick-races: fixed_addresses = $(shell setarch -R true 2>/dev/null && echo setarch -R)
races quick-races: export TSAN_OPTIONS = halt_on_error=1 abort_on_error=1 second_deadlock_stack=1
# This build has no shared library for Python to load.
races quick-races: without_library = --ignore tests/api
races-build:
	@scripts/packages.sh install build test races
	$(configure) $(BUILD)/races -DYOKE_TESTS=ON -DYOKE_SANITIZE=thread
	$(compile) $(BUILD)/races -j $(JOBS) --target race_tests

races: python-all races-build
	$(fixed_addresses) ctest --test-dir $(BUILD)/races -R 'test_pool|^comm/' --output-on-failure --no-tests=error
	YOKE_BUILD=$(BUILD)/races $(fixed_addresses) $(ALL_VENV)/bin/python -m pytest -m races $(without_library) $(PYTEST_FLAGS)

quick-races: python-all races-build
	$(fixed_addresses) ctest --test-dir $(BUILD)/races -R test_pool --output-on-failure --no-tests=error
	YOKE_BUILD=$(BUILD)/races $(fixed_addresses) $(ALL_VENV)/bin/python $(pytest) -m quick_races $(without_library)

fuzz:
	@scripts/packages.sh install build python test fuzz
	$(configure) $(BUILD)/fuzz -DYOKE_TESTS=ON -DYOKE_SANITIZE=address,undefined,fuzzer-no-link \
	    -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=None
	$(compile) $(BUILD)/fuzz -j $(JOBS) --target fuzzer
	python3 scripts/fuzz.py $(BUILD)/fuzz $(FUZZ_TARGETS) --seconds $(FUZZ_SECONDS) --jobs $(JOBS)

cross: cross-setup
	$(compile) $(BUILD)/aarch64 -j $(JOBS) --target yoke_program device_test_kernels

cross-setup:
	@scripts/packages.sh install build cross
	scripts/arm_libraries.sh $(BUILD)/aarch64/root
	$(configure) $(BUILD)/aarch64 -DYOKE_TESTS=ON -DYOKE_GGML=OFF -DCMAKE_TOOLCHAIN_FILE=cmake/aarch64.cmake

# Unoptimised, because nothing here can run it. Without a zig on the path, the full Python environment has one.
has_zig := $(shell command -v zig)
macos: ggml $(if $(has_zig),,python-all)
	@scripts/packages.sh install build rdma python
	$(if $(has_zig),python3,$(ALL_VENV)/bin/python) scripts/macos_root.py $(BUILD)/macos/root
	$(configure) $(BUILD)/macos -DCMAKE_TOOLCHAIN_FILE=cmake/macos.cmake -DCMAKE_BUILD_TYPE=None
	$(compile) $(BUILD)/macos -j $(JOBS) --target yoke_installed

lint: python ggml $(if $(can_cross),cross-setup)
	@scripts/packages.sh install build test lint
	@clang-format --dry-run --Werror $(call sources,*.[ch])
	$(VENV)/bin/python scripts/check_folders.py
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy $(filter-out tests/%,$(call sources,*.py))
	$(configure) $(BUILD) -DYOKE_TESTS=ON
	$(VENV)/bin/python scripts/tidy.py $(BUILD) --jobs $(JOBS)
	$(if $(can_cross),$(VENV)/bin/python scripts/tidy.py $(BUILD)/aarch64 --jobs $(JOBS) --only 'cpu/(arm|kernels)|ggml/stub')

format: python
	@scripts/packages.sh install lint
	@clang-format -i $(call sources,*.[ch])
	$(VENV)/bin/ruff check --select I --fix
	$(VENV)/bin/ruff format

install: all
	cmake --install $(BUILD) --prefix '$(patsubst ~/%,$(HOME)/%,$(PREFIX))'

package: all
	@scripts/packages.sh install package
	cd $(BUILD) && cpack

wheel:
	@scripts/packages.sh install build rdma python
	scripts/wheel.sh $(BUILD)/wheel $(WHEEL_FLAGS)

clean:
	rm -rf $(BUILD)

# An environment that VENV names is used as it is.
python: $(if $(filter .venv,$(VENV)),.venv/installed)
python-all: $(if $(filter .venv,$(VENV)),.venv-all/installed)

.venv/installed: tests/requirements.txt scripts/environment.py
	@scripts/packages.sh install python
	python3 scripts/environment.py .venv tests/requirements.txt
	touch $@

.venv-all/installed: tests/requirements-all.txt tests/requirements.txt scripts/environment.py scripts/llama_cpp_files.py
	@scripts/packages.sh install python
	python3 scripts/environment.py .venv-all tests/requirements-all.txt
	.venv-all/bin/python scripts/llama_cpp_files.py
	touch $@
