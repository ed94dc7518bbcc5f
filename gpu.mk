# Not .venv and not python3.14: a GPU machine's own python3 has the torch that matches its driver.
PATH_PYTHON = "$$($(FIND_PYTHON) 12 99 "$${PYTHON:-python3}" || echo "$${PYTHON:-python3}")"

.PHONY: gpu-check gpu-wheels
gpu-check: ## Check every preset on a GPU, with the Python on the PATH and no network: [ARGS=...]
	@$(PATH_PYTHON) -m benchmarks.gpu_check $(ARGS)

gpu-wheels: ## Fetch into .wheels the small packages that gpu-check's machine may lack
	rm -f .wheels/jsonargparse-*.whl
	$(PATH_PYTHON) -m pip download --quiet --disable-pip-version-check --only-binary=:all: --no-deps --dest .wheels \
	  --python-version 3.12 --constraint requirements.lock \
	  jsonargparse docstring-parser typeshed-client platformdirs
