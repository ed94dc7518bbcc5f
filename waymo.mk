# The official Waymo package clashes with torch and wandb, so it gets an environment of its own.
WAYMO_PYTHON ?= python3.11
WAYMO_VENV := .venv-waymo
WAYMO_PACKAGE := waymo-open-dataset-tf-2-12-0==1.6.7
WAYMO_ENV := REID_WAYMO_PYTHON=$(WAYMO_VENV)/bin/python OMP_NUM_THREADS=1

$(WAYMO_VENV)/.installed:
	@python=$$($(FIND_PYTHON) 11 11 "$(WAYMO_PYTHON)") || \
		{ echo "The official Waymo package needs Python 3.11. Set WAYMO_PYTHON to one."; exit 1; }; \
		"$$python" -m venv --clear $(WAYMO_VENV)
	$(WAYMO_VENV)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check $(WAYMO_PACKAGE)
	touch $@

.PHONY: test-waymo bench-waymo
test-waymo: install $(WAYMO_VENV)/.installed ## Check the Waymo reader against the official package (a 3 GB install)
	$(WAYMO_ENV) $(BIN)/python -m pytest tests/waymo_oracle

bench-waymo: install $(WAYMO_VENV)/.installed ## Time the Waymo reader against the official package
	$(WAYMO_ENV) $(BIN)/python -m benchmarks.waymo_points
