# Needs only Python 3.10 or later. Everything is installed into VENV.
PYTHON ?= python3
VENV ?= .venv
# Most tests wait for jobs, so more of them than there are cores run at once.
JOBS ?= 5

.PHONY: example test lint benchmarks soak

example: $(VENV)/.examples
	$(VENV)/bin/mpicluster run examples/climatology.py

test: $(VENV)/.test
	$(VENV)/bin/pytest -n $(JOBS) --maxschedchunk 1 $(TESTS)

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

benchmarks: $(VENV)/.benchmarks
	$(VENV)/bin/python -m benchmarks $(ONLY)

soak: $(VENV)/.benchmarks
	$(VENV)/bin/python -m benchmarks soak mixes

# The extra of that name.
$(VENV)/.%: setup.cfg
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[local,$*]'
	touch $@
