PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
# A file's tests share their servers, and threads in several processes at once only fight.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install demo test test-clusters test-slurm-24 test-install lint manual reference bench rights pins

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/gpuplan demo

# The files are shuffled, and so are the tests in each. The seed is printed: SEED=123 repeats that order.
test: $(INSTALLED)
	$(PYTEST) --no-loadscope-reorder --random-order $(if $(SEED),--random-order-seed $(SEED))

# Needs root, on Debian: it installs Slurm, Kubernetes, Prometheus and PostgreSQL, and starts them on loopback.
test-clusters: $(INSTALLED)
	tests/live/install.sh
	$(PYTEST) --numprocesses 3 tests/live

# The tests that use Slurm, on Debian 13's 24.11 in a folder of its own. Needs root, on Debian 12.
TRIXIE ?= $(abspath $(VENV))/trixie
test-slurm-24: $(INSTALLED)
	tests/live/install.sh
	tests/live/install_slurm_24.sh $(TRIXIE)
	SLURM_ROOT=$(TRIXIE) $(PYTEST) --numprocesses 3 $(shell grep -l slurm_rig tests/live/test_*.py)

# Installs the last commit four times over, with the newest dependencies, and runs the demo in each.
test-install: $(INSTALLED)
	$(PYTEST) --numprocesses 0 --verbose tests/install/fresh_installs.py

lint: manual
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual in site/. A broken link, or a page that mkdocs.yml does not list, fails it.
manual: $(INSTALLED)
	$(BIN)/mkdocs build --strict

# Writes docs/reference and the worked decision's picture from the code. A test fails when that is due.
reference: $(INSTALLED)
	$(BIN)/python -m tools.reference
	$(BIN)/python -m tools.decision

# Every benchmark runs even if an earlier one misses a target. BENCH=planning runs only that one.
BENCH ?= run_time run_time_priors inference demand run_time_scale drift replay situations priority hidden_limits ablation replay_speed three_services \
	planning reaction slurm storage report savings importing web demo
bench: $(INSTALLED)
	@missed=; for name in $(BENCH); do \
		printf '\n## %s\n' $$name; $(BIN)/python -m benchmarks.$$name || missed="$$missed $$name"; \
	done; [ -z "$$missed" ] || { echo "Targets were missed in:$$missed"; exit 1; }

# The Helm chart grants what the code says that it needs.
rights: $(INSTALLED)
	$(BIN)/python -m gpuplan.integrations.kubernetes.rights > deploy/helm/gpuplan/rights.yaml

pins: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml -o constraints.txt

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv==0.13.15

# Without bytecode, imports take twice as long and a first Prefect flow can time out.
$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q src
	@touch $@
