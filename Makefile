# Every target sets up the environment that it needs. PYTHON is 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
PINS ?=
NEWEST_JAX := 0.12.1
# The first that has Mosaic GPU's interface as the kernels use it.
MIDDLE_JAX := 0.11.2
TORCH_PYTHON ?= .venv-torch/bin/python

# With a card, the CUDA extra that its driver can run.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eom1 '^[0-9]+')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))

# Most of an install's time would go to bytecode for modules that no test imports. Python writes it
# for the others when it first meets them.
INSTALL := pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

# A file's tests share a worker, and files start in the order that tests/conftest.py gives them.
BY_FILE := -n 2 --dist loadfile --no-loadscope-reorder

CARD_TESTS := $(addprefix tests/,kernels/test_delta_net_mosaic.py kernels/test_experts.py \
	kernels/test_mma.py kernels/test_quantised.py kernels/test_wgmma.py runner/test_backends.py \
	kernels/test_cutoff.py kernels/test_lora.py kernels/test_write_kernel.py test_card_costs.py \
	runner/test_blackwell_builds.py \
	runner/test_builds_for_cards.py runner/test_fp8_builds.py runner/test_quantised_builds.py \
	runner/test_recurrent_builds.py)

# Compiled programs are kept from one run to the next. Tests of a first start make their own folder.
test test-newest test-middle test-cards test-xla test-slow: \
	export JAX_COMPILATION_CACHE_DIR = $(CURDIR)/.test-cache

.PHONY: demo docs lint test test-newest test-middle test-cards test-xla test-gpu test-simulated \
	test-simulated-quick test-simulated-more test-slow test-clients test-all release-check

demo: .venv-demo/installed
	.venv-demo/bin/jaxllm generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --max-tokens 64 \
		"What is the capital of France?" "Write one sentence about the sea."

test: $(VENV)/installed
	$(VENV)/bin/pytest -m "not slow" $(if $(CUDA),,$(BY_FILE))

# One build for each card, each kind of kernel, and the engine on the newest JAX, without torch.
test-newest: .venv-newest/installed
	.venv-newest/bin/pytest -m "not slow" tests/kernels tests/runner \
		-k "decode_step or pointer or (test_mma and mixed) or short_tiles or default_is_native or cut_short"

# A build with each kind of copy, and the Mosaic kernel's numbers, on a JAX between the other two.
test-middle: .venv-middle/installed
	.venv-middle/bin/pytest -m "not slow" tests/runner/test_builds_for_cards.py tests/kernels \
		-k "(decode_step and (h100 or l4)) or (test_mma and mixed)"

# All the tests of the kernels and the builds for cards on the newest JAX, and a few on the middle one.
test-cards: .venv-newest/installed test-middle
	.venv-newest/bin/pytest -m "not slow" -n 2 tests/kernels tests/runner
	.venv-newest/bin/pytest -m slow -n 2 $(CARD_TESTS)

# With no compiler, every engine on a CPU falls back to XLA. Tests that build no engine are left out.
test-xla: $(VENV)/installed
	CXX=no-compiler OPTIMISED=1 $(VENV)/bin/pytest $(BY_FILE) -m "not slow" -k "not (interpret or triton)" \
		$(addprefix tests/,batch engine entrypoints lora models pooling quantisation sampling sharded training) \
		$(addprefix tests/runner/,test_compilation.py test_memory.py) tests/structured/test_engine.py

test-gpu: $(VENV)/installed
	$(VENV)/bin/pytest -m gpu

# `simulate-CARD-JAX` runs the `gpu` tests on one simulated card. ARGS go to pytest. One test needs
# an array of over 4 GiB.
simulate = SIMULATOR_MIB=10240 $(1)/bin/python tests/simulator/run.py $(2) $(1)/bin/python -m pytest -m gpu
CARDS := t4 l4 a100 h100
test-simulated: $(foreach jax,$(NEWEST_JAX) $(MIDDLE_JAX),$(CARDS:%=simulate-%-$(jax))) simulate-a100-oldest \
	simulate-b200-$(NEWEST_JAX) simulate-rtx-pro-6000-$(NEWEST_JAX)

simulate-%-$(NEWEST_JAX): .venv-simulated-$(NEWEST_JAX)/installed
	$(call simulate,$(<D),$*) $(ARGS)

simulate-%-$(MIDDLE_JAX): .venv-simulated-$(MIDDLE_JAX)/installed
	$(call simulate,$(<D),$*) $(ARGS)

# Python 3.11 has an older JAX, on which cards get Triton's attention, and a T4 gets XLA's.
simulate-%-oldest: $(VENV)/installed
	$(call simulate,$(<D),$*) $(ARGS)

# The README's example on a T4, and on the other cards each kind of copy, product and 8-bit float.
test-simulated-quick: .venv-simulated-$(NEWEST_JAX)/installed
	$(call simulate,$(<D),t4) tests/card tests/kernels/test_mosaic.py -k "readme or test_mosaic.py"
	$(call simulate,$(<D),a100) tests/simulator tests/kernels \
		-k "simulator or test_mosaic.py or (on_this_card and fp8) or in_flight"
	$(call simulate,$(<D),h100) tests/card -k "few_pages and wgmma"

# An engine with each other kind of kernel.
test-simulated-more: .venv-simulated-$(NEWEST_JAX)/installed
	$(call simulate,$(<D),t4) tests/card tests/kernels/test_encoder_attention.py -k "gpt_oss-mxfp4 or encoder_attention"
	$(call simulate,$(<D),h100) tests/card -k "(few_pages and mosaic) or (test_in_float16 and nemotron_h and not moe)"

# Two parts run at a time, the longest first, so that no core waits for a part's last tests.
test-all: $(VENV)/ray
	$(MAKE) --jobs=2 --output-sync=target lint docs test-cards test-slow test test-xla test-simulated-quick \
		test-simulated-more

test-slow: $(VENV)/ray
	$(VENV)/bin/pytest -m "slow and not release" $(if $(CUDA),,-n 2)

# What takes hours, or guards only against a change outside the project.
release-check: test-all test-simulated test-clients .venv-middle/installed
	$(VENV)/bin/$(INSTALL) -e ".[notebooks]"
	$(VENV)/bin/pytest -m release $(if $(CUDA),,-n 2)
	.venv-middle/bin/pytest -n 2 $(CARD_TESTS) -k "not (70b or real_checkpoint or every_tiling)"

# lm-eval, Outlines, LangChain, TRL and the quantisers themselves. They bring many packages, so they are
# kept apart.
test-clients: .venv-clients/installed
	.venv-clients/bin/pytest tests/clients/real.py tests/clients/quantisers.py tests/clients/grpo.py

docs: .venv-docs/installed
	.venv-docs/bin/mkdocs build --strict

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The reference is read from the source, so the package itself need not be installed.
.venv-docs/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(INSTALL) "mkdocs>=1.6,<2" "mkdocstrings[python]>=1" ruff
	touch $@

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(INSTALL) -e ".$(if $(CUDA),[$(CUDA)])"
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(INSTALL) -e ".[test,reference,serve,agents,bench,lint,xgrammar,outlines,otel,$(or $(CUDA),cross)]" $(PINS)
	# The tests read only the published chat templates that TRL ships.
	$(@D)/bin/$(INSTALL) --no-deps trl==1.20.0
	touch $@

$(VENV)/ray: $(VENV)/installed
	$(VENV)/bin/$(INSTALL) -e ".[ray]"
	touch $@

.venv-newest/installed: JAX := $(NEWEST_JAX)
.venv-middle/installed: JAX := $(MIDDLE_JAX)
.venv-newest/installed .venv-middle/installed: pyproject.toml
	python=$$(.ci/find-python 3.12 3.13 3.14) && "$$python" -m venv $(@D)
	$(@D)/bin/$(INSTALL) -e ".[test,$(or $(CUDA),cross)]" jax==$(JAX)
	touch $@

# PyPI's torch brings NVIDIA's libraries, which the simulator replaces. So these environments stand
# on conda-forge's CPU build, or on that of any other Python from 3.12 that TORCH_PYTHON names.
.venv-torch/bin/python:
	micromamba create -qy -p "$(CURDIR)/.venv-torch" -c conda-forge python=3.12 "pytorch=2.13.0=cpu_generic*"

.PRECIOUS: .venv-simulated-%/installed
.venv-simulated-%/installed: pyproject.toml | $(TORCH_PYTHON)
	$(TORCH_PYTHON) -m venv --system-site-packages $(@D)
	$(@D)/bin/$(INSTALL) -e ".[test,reference,cross]" jax==$*
	touch $@

.venv-clients/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(INSTALL) -e ".[test,reference,serve,clients]"
	# The tests use only these two's packers. The rest of them needs an older transformers.
	$(@D)/bin/$(INSTALL) --no-deps autoawq==0.2.9
	$(@D)/bin/$(INSTALL) --no-deps --only-binary :all: --python-version 3.11 auto-gptq==0.7.1 \
		--target "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')"
	touch $@
