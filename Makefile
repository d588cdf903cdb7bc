# Every target sets up the environment that it needs. PYTEST_ARGS, PROOF_ARGS, SPMD_ARGS and DEMO_ARGS are passed on.
VENV ?= .venv
VENV_LATEST ?= .venv-latest
WORKERS ?= 2

PYTHONS = python3 python3.12 python3.13 python3.11 $(wildcard $(HOME)/.pyenv/versions/3.1[1-3]*/bin/python)
python_from = $(shell for python in $(PYTHONS); do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, $(1)))' 2>/dev/null && echo $$python && break; done)
PYTHON ?= $(or $(call python_from,11),$(error Python 3.11 or newer was not found; set PYTHON))
PYTHON_LATEST ?= $(or $(call python_from,12),$(error Python 3.12 or newer was not found; set PYTHON_LATEST))

# torch_xla, TorchTPU and libtpu have wheels for x86-64 Linux only, and torch_xla none past Python 3.13.
HAS_TPU_WHEELS = import platform, sys; \
	sys.exit((sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 14))

# Everything imports, and a host with chips has libtpu: without it, all would run on the CPU.
IS_USABLE = import importlib.util, sys, torch._dynamo, jax.experimental.pallas.tpu; \
	from torch_bsattn._transports.libtpu import chips_on_bus; \
	sys.exit("$(NO_LIBTPU)" if chips_on_bus()[0] and not importlib.util.find_spec("libtpu") else 0)
NO_LIBTPU = ERROR: this host has TPU chips, and libtpu could not be installed. \
	Use Python 3.11 to 3.13, and a package registry that offers libtpu.

# uv unpacks the several gigabytes of torch in a fraction of pip's time, but does not read pip's settings.
install = UV_SYSTEM_CERTS=1 $(1)/bin/uv pip install --quiet --python $(1)/bin/python $(2) \
	|| $(1)/bin/python -m pip install --no-compile $(2)

# Nothing is byte-compiled on installing, so Python must be free to cache what it imports.
unexport PYTHONDONTWRITEBYTECODE

# $(call set_up,folder,python,extras,more extras where there are TPU wheels,other requirements)
# Where the registry withholds libtpu, the rest is installed and the tests that need it are skipped.
define set_up
test -x $(1)/bin/python || $(2) -m venv $(1)
test -x $(1)/bin/uv || $(1)/bin/python -m pip install --quiet uv
rm -f $(1)/withheld.txt
! $(1)/bin/python -c '$(HAS_TPU_WHEELS)' || $(1)/bin/python scripts/ask_for_libtpu.py $(1)/withheld.txt
extras=$(3); if $(1)/bin/python -c '$(HAS_TPU_WHEELS)'; then extras=$(3),$(4); fi; \
	test ! -e $(1)/withheld.txt || export UV_EXCLUDE=$(1)/withheld.txt; \
	$(call install,$(1),--editable ".[$$extras]" $(5))
@TORCH_DEVICE_BACKEND_AUTOLOAD=0 $(1)/bin/python -c '$(IS_USABLE)'
touch $@
endef

.PHONY: demo docs test test-latest check-kernels release-check test-tpu lint setup setup-latest

demo: setup
	$(VENV)/bin/python examples/train.py $(DEMO_ARGS)

test: setup
	$(VENV)/bin/python -m pytest -n $(WORKERS) $(PYTEST_ARGS)

# All that does not need torch_xla, on the newest torch, jax and libtpu.
test-latest: setup-latest
	$(VENV_LATEST)/bin/python -m pytest -n $(WORKERS) $(PYTEST_ARGS)

# The TPU kernels of both stacks, side by side. Only the first has the layout passes, and lends them to the second.
check-kernels: setup setup-latest
	$(VENV_LATEST)/bin/python -m kernel_proof --layout-python $(VENV)/bin/python $(PROOF_ARGS) & latest=$$!; \
	$(VENV)/bin/python -m kernel_proof $(PROOF_ARGS); default=$$?; wait $$latest && exit $$default

# Every test on both stacks, with those that are too slow for each change: the docs' programs, the wheel and launchers.
release-check: lint docs
	$(MAKE) check-kernels test test-latest PROOF_ARGS=--all PYTEST_ARGS="--release $(PYTEST_ARGS)"

# On a TPU host. One process at a time, because only one can hold the chips, and SPMD needs its own.
test-tpu: setup
	BSATTN_TEST_TPU=1 $(VENV)/bin/python -m pytest --release $(PYTEST_ARGS); suite=$$?; \
	BSATTN_TEST_TPU=spmd $(VENV)/bin/python -m pytest tests/runtimes/spmd_cases.py $(SPMD_ARGS) && exit $$suite

# Into site/. A broken link fails it.
docs: setup
	$(VENV)/bin/mkdocs build --strict

lint: setup
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

setup: $(VENV)/.installed
setup-latest: $(VENV_LATEST)/.installed

comma = ,

# With transformers 4 here, the two environments test both of its major versions.
$(VENV)/.installed: pyproject.toml
	$(call set_up,$(VENV),$(PYTHON),dev,xla$(comma)torchax,"transformers<5")

$(VENV_LATEST)/.installed: pyproject.toml
	$(call set_up,$(VENV_LATEST),$(PYTHON_LATEST),dev,torch-tpu$(comma)peers)
