# make           builds build/riffle, with Vulkan, and with CUDA if nvcc is there
# make install   installs it under PREFIX, which is /usr/local unless given
# make package   makes a .deb and a tarball in build/, or a zip on Windows
# make demo      answers a question about a long document, compressed and not
# make test      runs the tests on all cores; PYTEST_FLAGS go to pytest
# make test-gpu  runs the tests that need a GPU: those of CUDA and Vulkan, or the kinds in GPU_TESTS
# make lint      runs the formatters and linters, and compiles the code for Windows and macOS
# make fuzz      runs each fuzz target, or those in FUZZ, for FUZZ_SECONDS
# make sanitize  runs the tests under ASan, UBSan and LSan, and the server's under TSan
# make oracle    compares with transformers and llama.cpp (whose programs must be on PATH)
# make benches   builds the programs in bench/
#
# Each first installs or names the packages that it lacks. CMAKE_FLAGS go to CMake: make CMAKE_FLAGS=-DRIFFLE_CUDA=OFF

BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc 2>/dev/null || sysctl -n hw.ncpu)
FUZZ_SECONDS ?= 5
GPU_TESTS ?= cuda|vulkan
VENV = .venv
# The tests in a file share servers and models, so each file stays in one process.
PYTEST = $(VENV)/bin/pytest --numprocesses=$(JOBS) --dist=loadfile
MAKEFLAGS += --no-print-directory

# Homebrew keeps its libedit out of the way of the system's, which is too old.
ifeq ($(shell uname),Darwin)
export PKG_CONFIG_PATH := $(shell brew --prefix)/opt/libedit/lib/pkgconfig:$(PKG_CONFIG_PATH)
endif

BUILD_PACKAGES = build-essential ca-certificates cmake pkg-config libcurl4-openssl-dev libedit-dev libjansson-dev \
	libmicrohttpd-dev libpcre2-dev libssl-dev libuchardet-dev libutf8proc-dev libxxhash-dev \
	libjpeg-dev libpng-dev libwebp-dev zlib1g-dev glslang-tools libvulkan-dev
SERVER_TESTS = cache dashboard dialects embeddings http image_files images isolation routes server soak switching upstream_*
C_FILES = $(shell find src tests bench packaging -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')

.PHONY: all configure install package demo test test-gpu test-programs lint fuzz sanitize oracle benches clean

all: configure
	@cmake --build $(BUILD) --parallel $(JOBS)

configure:
	@tools/install-packages $(BUILD_PACKAGES) $(EXTRA_PACKAGES)
	@cmake -S . -B $(BUILD) --log-level=NOTICE $(CMAKE_FLAGS)

install: all
	cmake --install $(BUILD) --prefix "$(patsubst ~/%,$(HOME)/%,$(PREFIX))"

package: EXTRA_PACKAGES = dpkg-dev file
package: all
	cd $(BUILD) && cpack

demo: all
	@tools/demo $(BUILD)/riffle

VULKAN_TEST_PACKAGES = mesa-vulkan-drivers vulkan-validationlayers
test-programs lint: EXTRA_PACKAGES = dpkg-dev file git libcmocka-dev poppler-utils $(VULKAN_TEST_PACKAGES)
test-programs: all $(VENV)/ready
	@cmake --build $(BUILD) --parallel $(JOBS) --target test_programs
	@$(VENV)/bin/python tests/tiny_models.py $(BUILD)/tiny

# Without the browser, which Ubuntu has only as a snap, the dashboard's tests are skipped.
test: test-programs
	-@tools/install-packages chromium chromium-driver
	ctest --test-dir $(BUILD) --output-on-failure --parallel $(JOBS)
	$(PYTEST) --build=$(BUILD) $(PYTEST_FLAGS)

test-gpu: test-programs
	ctest --test-dir $(BUILD) -C gpu -L '$(GPU_TESTS)' --output-on-failure --parallel $(JOBS) --no-tests=error

lint: configure $(VENV)/ready
	@tools/install-packages clang-format clang-tidy
	@echo clang-format && clang-format --dry-run --Werror $(C_FILES)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy bench tools
	$(VENV)/bin/python tools/tidy.py $(BUILD) $(JOBS)
	$(VENV)/bin/python tools/cross_check.py $(JOBS)

# $(call build_sanitized,KIND,TARGETS) builds in $(BUILD)-KIND.
define build_sanitized
	@tools/install-packages $(BUILD_PACKAGES) dpkg-dev file libcmocka-dev poppler-utils clang libclang-rt-dev llvm
	@cmake -S . -B $(BUILD)-$(1) --log-level=NOTICE -DCMAKE_C_COMPILER=clang -DRIFFLE_SANITIZE=$(1) $(CMAKE_FLAGS)
	@cmake --build $(BUILD)-$(1) --parallel $(JOBS) --target $(2)
	@$(VENV)/bin/python tests/tiny_models.py $(BUILD)-$(1)/tiny
endef

fuzz: $(VENV)/ready
	$(call build_sanitized,address,fuzzers)
	$(VENV)/bin/python tools/fuzz.py $(BUILD)-address $(FUZZ_SECONDS) $(JOBS) $(FUZZ)

sanitize: $(VENV)/ready
	$(call build_sanitized,address,all test_programs)
	ctest --test-dir $(BUILD)-address --output-on-failure --parallel $(JOBS)
	$(PYTEST) --build=$(BUILD)-address
	$(call build_sanitized,thread,all test_programs)
	ctest --test-dir $(BUILD)-thread --output-on-failure --parallel $(JOBS) -R 'engine|task_queue|cache|pool'
	$(PYTEST) --build=$(BUILD)-thread $(SERVER_TESTS:%=tests/test_%.py)

oracle: test-programs
	$(VENV)/bin/pip install -q -r tests/oracle/requirements.txt
	$(VENV)/bin/pytest --build=$(BUILD) -o addopts=-ra tests/oracle $(PYTEST_FLAGS)

benches: all
	@cmake --build $(BUILD) --parallel $(JOBS) --target benches

# Of trl only the chat templates are used, so its dependencies are left out.
$(VENV)/ready: tests/requirements.txt
	@tools/install-packages python3 python3-venv
	@echo "Installing the tests' Python packages in $(VENV)"
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install -q -r tests/requirements.txt
	$(VENV)/bin/pip install -q --no-deps trl==1.20.0
	@touch $@

clean:
	rm -rf $(BUILD) $(BUILD)-address $(BUILD)-thread $(VENV)
