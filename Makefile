# Needs only Python 3.10 or later. Everything is installed into VENV.
PYTHON ?= python3
VENV ?= .venv
# Most tests wait for jobs, so more of them than there are cores run at once.
JOBS ?= 5
LOWEST = $(VENV)-lowest
QUICK = tests/test_smoke.py tests/base tests/engine tests/request tests/doctor/test_saving.py
# These start many clusters, or a browser. They run on the test site, and where TESTS is given.
SLOW = tests/real tests/examples tests/dashboard tests/promises/test_releases.py \
	tests/doctor/test_doctor.py tests/driver/test_outcomes.py tests/manage/test_finding.py \
	tests/mpi/test_cores.py tests/node/test_job.py
TESTS ?= $(if $(SLURM_SITE_INSIDE),,$(addprefix --ignore=,$(SLOW)))

.PHONY: example test test-lowest lint docs benchmarks soak

example: $(VENV)/.examples
	$(VENV)/bin/mpicluster run examples/climatology.py

test: $(VENV)/.test
	$(VENV)/bin/pytest -n $(JOBS) --maxschedchunk 1 $(TESTS)

# On the lowest versions that setup.cfg allows.
test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest -n 2 $(QUICK)

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

docs: $(VENV)/.docs
	rm -rf build/site
	$(VENV)/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs/site . build/site

benchmarks: $(VENV)/.benchmarks
	$(VENV)/bin/python -m benchmarks $(ONLY)

soak: $(VENV)/.benchmarks
	$(VENV)/bin/python -m benchmarks soak mixes

$(LOWEST)/installed: $(VENV)/.lowest
	$(PYTHON) -m venv --clear --without-pip $(LOWEST)
	$(VENV)/bin/uv pip install --python $(LOWEST) --resolution lowest-direct --editable '.[local]'
	$(VENV)/bin/uv pip install --python $(LOWEST) --quiet hypothesis pytest pytest-timeout pytest-xdist
	touch $@

# Apart, since mpi4py would otherwise find it before MPICH.
$(VENV)/intel: $(VENV)/.test
	$(VENV)/bin/python -m pip install --quiet --prefix $@ impi-rt
	touch $@

# The extra of that name.
$(VENV)/.%: setup.cfg
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[local,$*]'
	touch $@
