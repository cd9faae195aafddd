PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet

# So the tests' build finds the library's objects from the wheel's.
export CXX
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
export CCACHE_DIR := $(CURDIR)/build/ccache
export CCACHE_BASEDIR := $(CURDIR)

# Folders too, so that removing a file counts as a change.
SOURCES := $(shell find include src bindings bench python cmake hw -name __pycache__ -prune -o -print) \
           CMakeLists.txt pyproject.toml

# Or make would build the folder bench/vlink from bench/vlink.cpp.
.SUFFIXES:

.PHONY: setup run tools test test-gpu test-install test-portable soak wheel sanitized-builds sanitize lint format clean

setup: .venv/installed

run: setup
	$(BIN)/memferry demo

tools: .venv/test-tools
	scripts/packages.sh checks

test: .venv/test-tools
	cmake --preset release
	cmake --build --preset release
	ctest --preset release -j 2
	$(BIN)/python -m pytest

# For a machine with a GPU. It builds nothing: scripts/gpu-kit.sh does that beforehand.
test-gpu:
	PYTHON="$(PYTHON)" scripts/test-gpu.sh

wheel:
	PYTHON="$(PYTHON)" scripts/wheel.sh

test-install: wheel
	PYTHON="$(PYTHON)" scripts/test-install.sh

test-portable:
	scripts/test-portable.sh

SOAK_SECONDS ?= 600
SOAK_SEED ?= 1

soak: .venv/test-tools
	$(BIN)/python tests/soak/soak.py --seconds $(SOAK_SECONDS) --seed $(SOAK_SEED)

sanitized-builds: tools
	for preset in asan tsan; do cmake --preset $$preset && cmake --build --preset $$preset -j $$(nproc) || exit; done

sanitize: sanitized-builds
	scripts/sanitize.sh

lint: tools
	scripts/lint.sh

format: .venv/test-tools
	git ls-files '*.cpp' '*.hpp' 'include/*.h' 'examples/*.c' | xargs clang-format -i
	$(BIN)/ruff format

clean:
	rm -rf build dist .venv

.venv/installed: $(SOURCES)
	scripts/packages.sh build
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Building memferry and installing it in .venv; the first time takes a few minutes."
	$(PIP) install '.[bench]'
	cmake --install build/wheel --component sdk --prefix .venv >/dev/null
	touch $@

.venv/test-tools: .venv/installed
	scripts/packages.sh test
	$(PIP) install 'memferry[test]'
	touch $@
