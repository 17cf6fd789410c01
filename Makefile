# Needs Rust, Python 3.10 or later and make. Everything else is installed into $(VENV).
PYTHON ?= python3
VENV ?= .venv
export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
# Trust the machine's certificates, as pip does.
export UV_SYSTEM_CERTS := 1

.PHONY: demo test test-rust test-python test-all lint lint-rust lint-python build
.PHONY: wheel packaging versions bench gpu-check recordings format-fixture field tools

demo: $(VENV)/demo.installed build
	whyoom run examples/evaluate.py

test: test-rust test-python

# One test reads the headers of the environment's Python, and needs none of its packages.
test-rust: lint-rust
	cargo test --workspace --locked -- --quiet

# Many tests mostly wait, so there are more workers than a small machine has cores.
test-python: lint-python build
	pytest -n 3 --dist worksteal --durations 15 -m 'not slow'

test-all: test
	pytest -n 2 --dist worksteal -m slow

# Runs the cases again, for crates/replay to diagnose: all of them, or CASES="NAME...".
recordings: $(VENV)/test.installed build
	python tests/record_cases.py $(CASES)
	cargo test -p whyoom-replay --locked -- --quiet

# Once for each new recording format, before its release.
format-fixture: $(VENV)/test.installed build
	python tests/record_cases.py --fixture

# Public repositories, unmodified and with bugs planted: docs/field.md. What FIELD lacks is cloned into it.
FIELD ?= target/field
field: $(VENV)/test.installed build $(FIELD)/packages $(FIELD)/packages-older
	python field/run.py $(FIELD) $(NAMES)

$(FIELD)/packages $(FIELD)/packages-older: pyproject.toml | $(VENV)/bin/uv
	rm -rf $@
	uv pip install --quiet --compile-bytecode --group $(subst packages,field,$(@F)) --target $@/site-packages

# These stay out of the environment: Lightning, for one, acts differently once it finds TensorBoard.
TOOLS = $(abspath target/tools/site-packages)
tools: $(VENV)/test.installed build
	uv pip install --quiet --compile-bytecode --group tools --target $(TOOLS)
	PYTHONPATH=$(TOOLS) pytest tests/test_tools.py

# Needs a real NVIDIA card, and Python 3.11 or later: docs/hardware.md.
gpu-check: $(VENV)/test.installed build
	python scripts/gpu_check.py $(OPTIONS)

lint: lint-rust lint-python

lint-rust: | $(VENV)/bin/uv
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings

lint-python: $(VENV)/test.installed
	ruff check
	ruff format --check
	mypy

build: $(VENV)/demo.installed
	maturin develop --uv --locked $(PROFILE)

wheel: $(VENV)/demo.installed
	rm -rf dist
	maturin build --locked --release --out dist
	maturin sdist --out dist

packaging: wheel
	python scripts/packaging_check.py dist

versions: wheel
	python scripts/versions.py dist/*.whl

bench: PROFILE = --release
bench: $(VENV)/bench.installed build
	python benchmarks/overhead.py
	python benchmarks/overhead.py --instructions
	python benchmarks/footprint.py
	python benchmarks/scaling.py

$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	pip install --quiet uv

# Without bytecode, every import of torch takes seconds longer.
$(VENV)/%.installed: pyproject.toml | $(VENV)/bin/uv
	uv pip install --quiet --compile-bytecode --group $*
	touch $@
