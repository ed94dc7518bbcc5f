SWEEP ?= quick
BIN := .venv/bin
FIND_PYTHON := sh scripts/find-python.sh
# An interpreter that PYTHON selected once remains the default for .venv. 3.14 comes next, for onnxruntime.
PYTHON_CANDIDATES := $(if $(PYTHON),"$$PYTHON","$$(cat .venv/.selected-python 2>/dev/null)" \
  python3.14 python3 python3.15 python3.13 python3.12)

# Paths reach the shell through the environment, so that spaces and quotes in them stay text.
export DATA OUT SWEEP PYTHON

.DEFAULT_GOAL := help
.PHONY: help install lock sweep test lint format bench

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 14

install: ## Build .venv from requirements.lock: [PYTHON=interpreter]
	@python=$$($(FIND_PYTHON) 12 99 $(PYTHON_CANDIDATES)) || { \
	  echo "error: reid-lightning needs Python 3.12 or later, and $(if $(PYTHON),PYTHON=$$PYTHON is not one,none is on the PATH)." \
	    "Try: make PYTHON=/path/to/python3.14" >&2; exit 1; }; \
	"$$python" scripts/install.py $(if $(PYTHON),--remember)

lock: install ## Update requirements.lock after a change to setup.cfg; ARGS=--upgrade takes the latest releases
	$(BIN)/uv pip compile setup.cfg --all-extras --group checkout --universal --python $(BIN)/python --python-version 3.12 \
	  --quiet --no-annotate --custom-compile-command 'make lock' --output-file requirements.lock $(ARGS)

sweep: install ## Train and compare models: [SWEEP=quick] [DATA=folder] [OUT=folder] [ONLINE=1] [ARGS=...]
	@$(BIN)/reid sweep "$$SWEEP" $${DATA:+--data.root "$$DATA"} $${OUT:+--out "$$OUT"} \
	  $(if $(filter-out 0,$(ONLINE)),--online) $(ARGS)

test: lint ## Lint and run the tests; REID_REAL_DATA=folder adds those on real sensor data
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: install ## Run ruff on all code and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install ## Format the code
	$(BIN)/ruff check --fix --quiet --exit-zero .
	$(BIN)/ruff format .

bench: install ## Print every speed ratio; REID_REAL_DATA=folder uses real crops
	$(BIN)/python -m benchmarks $(ARGS)

include waymo.mk
include wandb.mk
include gpu.mk
include kcf.mk
include tracking.mk
