# Each target sets up all that it needs in .venv. With PYTHON=/path/to/python it uses that Python
# as it is, and installs nothing. ARGS goes to the demo, the benchmark, the stress run or pytest.

ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
needs = .venv/$(1).txt
endif

BUILD = $(PYTHON) setup.py -q build_ext --inplace
TOOLS = memcheck racecheck initcheck

.PHONY: demo test bench wheel stress sanitize lint clean

demo: $(call needs,demo)
	$(BUILD)
	$(PYTHON) -m fusedconv demo $(ARGS)

test: $(call needs,test)
	$(BUILD)
	FUSEDCONV_STRICT=1 $(PYTHON) -m pytest $(ARGS)

bench: $(call needs,bench)
	$(BUILD)
	$(PYTHON) -m fusedconv bench $(ARGS)

wheel: $(call needs,wheel)
	$(PYTHON) -m build

stress: $(call needs,test)
	$(BUILD)
	FUSEDCONV_STRICT=1 $(PYTHON) -m tests.stress $(ARGS)

sanitize: $(call needs,test)
	$(BUILD)
	for tool in $(TOOLS); do $(PYTHON) tools/sanitize.py $$tool $(ARGS) || exit; done

lint: $(call needs,lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(shell command -v $(PYTHON)))clang-format --dry-run --Werror \
		$(shell find csrc include -type f ! -name '*.map')

clean:
	rm -rf build dist fusedconv/*.so

.venv/%.txt: pyproject.toml
	test -x .venv/bin/pip || python3 -m venv .venv
	$(PYTHON) tools/requirements.py $* > $@.new
	$(PYTHON) -m pip install -r $@.new
	mv $@.new $@
