PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PACKAGES := protocol hwprobe trainers daemon lab cli
PIP_INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: install demo demo-camera lab test test-machines lint docs upgrade

install: $(VENV)/.installed

demo: install
	@$(BIN)/opl-cli demo

demo-camera: $(VENV)/.media
	@$(BIN)/opl-cli demo --camera

lab: install
	@$(BIN)/opl-cli compose up

# Many tests wait on daemons, so it takes six at once to keep two cores busy. Each of the
# hundreds of processes that they start would compile the source again if no bytecode were kept.
test: $(VENV)/.dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 6 --dist loadgroup --no-loadscope-reorder

# The installer in a booted Debian, and the Compose lab. These need root and Docker.
test-machines: $(VENV)/.dev
	$(BIN)/pytest --exitfirst --timeout 3600 --numprocesses 2 --dist loadfile tests/machines

# mypy and import-linter cannot follow setuptools' package-dir, so they read the source through symlinks.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/opl
	for part in $(PACKAGES); do ln -sfn ../../../$$part build/typing/opl/$$part; done
	cd build/typing && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml -p opl
	cd build/typing && $(abspath $(BIN))/lint-imports --no-logo ../../pyproject.toml
	cd deploy && $(abspath $(BIN))/mypy --strict --cache-dir ../build/typing/deploy __main__.py installer

docs: install
	$(BIN)/python docs/generate_references.py

# Lock the newest release of every library, for all supported Pythons, and install those.
upgrade: $(VENV)/.dev
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.10 --extra dev \
		--no-annotate --custom-compile-command "make upgrade" --output-file constraints.txt pyproject.toml
	$(MAKE) $(VENV)/.dev

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --editable .
	$(BIN)/python -m compileall -q $(PACKAGES)
	touch $@

$(VENV)/.media: $(VENV)/.installed
	$(PIP_INSTALL) --editable '.[media]'
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@
