# Needs Python 3.11 or later. docs/extending.md describes the targets.

PYTHON ?= python3
VENV ?= .venv
# Where torch comes from. Empty means pip's default index, whose Linux build brings 5 GB of CUDA.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
# Arguments for `joulefl run` or for pytest, as in: make run ARGS="headline --seed 3"
ARGS ?=

REQUIREMENTS := $(wildcard deploy/requirements/*.txt) pyproject.toml
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
# An editable install hooks imports at run time. Editors and mypy need a plain path as well.
SHOW_SOURCE := $(BIN)/python -c 'import pathlib, sysconfig; \
	pathlib.Path(sysconfig.get_path("purelib"), "joulefl-src.pth").write_text(str(pathlib.Path("src").resolve()))'

.PHONY: run test test-slow lint client

run: $(VENV)/.has-joulefl
	$(BIN)/joulefl run $(ARGS)

test: $(VENV)/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not slow" -n auto --maxprocesses 4 $(ARGS)

test-slow: $(VENV)/.has-dev
	$(BIN)/pytest -m slow $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# For a device: no plotting or server libraries.
client: $(VENV)/.has-pip
	@test -n "$(TORCH_INDEX)" && $(INSTALL) --index-url $(TORCH_INDEX) -r deploy/requirements/torch.txt || \
	{ echo "No CPU build of torch from TORCH_INDEX=$(TORCH_INDEX). Check the network and the date, or name a mirror."; \
	echo "A device never takes torch from the default index, whose build brings 5 GB of CUDA."; exit 1; }
	$(INSTALL) -r deploy/requirements/client.txt
	$(INSTALL) --no-deps .

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("joulefl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# Debian 12's pip, 23.0.1, rejects packages on PyTorch's index.
$(VENV)/.has-pip: | $(BIN)/pip
	$(INSTALL) --upgrade pip
	@touch $@

$(VENV)/.has-torch: | $(VENV)/.has-pip
ifneq ($(TORCH_INDEX),)
	@echo "Installing the CPU build of torch from $(TORCH_INDEX)"
	@$(INSTALL) --retries 1 --timeout 10 --index-url $(TORCH_INDEX) -r deploy/requirements/torch.txt || \
	echo "No torch from $(TORCH_INDEX). Taking it from the default index, whose Linux build brings 5 GB of CUDA."
endif
	@touch $@

$(VENV)/.has-joulefl: $(VENV)/.has-torch $(REQUIREMENTS)
	$(INSTALL) --editable .
	@$(SHOW_SOURCE)
	@touch $@

$(VENV)/.has-dev: $(VENV)/.has-torch $(REQUIREMENTS)
	$(INSTALL) --editable ".[dev]"
	@$(SHOW_SOURCE)
	@touch $@ $(VENV)/.has-joulefl
