PYTHON ?= python3
BIN := .venv/bin
SPEECH := thinkomni/assets/speech

.PHONY: demo test lint gpu-check gpu-bench

# The first packaged clip of each class, whether or not the model labels it correctly.
demo: .venv/installed
	$(BIN)/thinkomni screen $(SPEECH)/real-00.flac $(SPEECH)/fake-00.flac $(SPEECH)/partial-00.flac

# Two processes of one thread each, since few of the tests can keep two threads busy.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# mypy and import-linter cannot follow the four directories that install inside `thinkomni`, so they read an installed copy.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install -q --no-deps --target build/installed .
	cd build/installed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p thinkomni
	cd build/installed && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache

gpu-check: .venv-gpu/installed
	.venv-gpu/bin/python -c "from thinkomni.edge.backends import cuda_device as c; c.require_cuda_device(); c.require_provider()"
	.venv-gpu/bin/pytest -q -k "not compile" tests/edge/test_cuda_*.py

gpu-bench: .venv-gpu/installed
	.venv-gpu/bin/thinkomni bench --profile paper --device cuda --without-drafts --runs 6 --work runs/bundles --out runs/gpu-bench

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[cpu,train,serve,cluster,dev]"
	touch $@

.venv-gpu/installed: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install -q -e ".[gpu,train,dev]"
	touch $@
