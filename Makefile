PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint docs bench papers model platforms

demo: $(VENV)/.installed
	"$(BIN)/haar" detect data/astronaut.jpg --draw out/demo.jpg
	@echo "The image is in out/demo.jpg"

test: $(VENV)/.installed-dev
	"$(BIN)/pytest" -q --numprocesses auto --dist loadgroup

lint: $(VENV)/.installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

# Regenerates docs/commands.md and docs/api.md, from --help and the docstrings.
docs: $(VENV)/.installed
	"$(BIN)/python" scripts/generate_docs.py

# ARM under qemu, and Windows under Wine. The script lists their requirements.
platforms: $(VENV)/.installed
	"$(BIN)/python" scripts/platforms.py

# Requires HAAR_DATA, the directory of public data sets. Each script lists its other requirements.
bench: $(VENV)/.installed-dev
	@: $${HAAR_DATA:?set it to the directory of public data sets}
	@failed=0; for script in scripts/bench_*.py; do \
		echo "== $$script"; "$(BIN)/python" $$script || failed=1; \
	done; exit $$failed

# Requires HAAR_DATA too; see docs/papers.md.
papers: $(VENV)/.installed-dev
	"$(BIN)/python" scripts/rotation_error.py
	"$(BIN)/python" scripts/lienhart_experiments.py

# Requires HAAR_WILD; see docs/face-model.md.
model: $(VENV)/.installed
	bash scripts/train_face.sh

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --editable ".[dev]"
	touch $(VENV)/.installed $@
