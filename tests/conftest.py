import gc
import importlib
import os
import shutil
import signal
import sys
import tempfile
import zlib

# Without a card, the CUDA plugin that compiles for cards must not try to start one.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Where workers share a few cores, torch's threads spend their time waiting for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Programs stay out of the user's cache. The Makefile names a folder that outlasts the run.
_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
# Importing and tracing make millions of objects, and the usual 700 has them searched too often.
gc.set_threshold(50_000)
# A shell starts a background job deaf to Ctrl-C, which some tests press here or in a child.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

import jax  # noqa: E402
import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from jaxllm import LLM  # noqa: E402
from jaxllm.entrypoints import chat_processor  # noqa: E402
from jaxllm.runner.kernels import backends  # noqa: E402
from tests import quick_compilation, support  # noqa: E402
from tests.simulator.run import CARDS  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# These start first, so that no worker is left alone with one at the end.
LONGEST = (
    "tests/test_installation.py",
    "tests/test_card.py",
    "tests/sharded/",
    "tests/runner/",
    "tests/kernels/",
    "tests/models/",
    "tests/training/",
    "tests/structured/",
    "tests/replies/",
    "tests/server/",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    _leave_most_builds_to_the_newest_jax(items)
    for item in items:
        if item.get_closest_marker("release"):
            item.add_marker(pytest.mark.slow)  # So "not slow" leaves it out too.
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: [not item.nodeid.startswith(path) for path in LONGEST])


def _leave_most_builds_to_the_newest_jax(items):
    """`make test-cards` makes all the builds for cards. The oldest JAX has one for each kernel."""
    kept = "decode_step[", "with_adapters[h100", "costliest_sampler[h100"
    for item in items if jax.__version_info__ < (0, 11) else ():
        is_slow = item.get_closest_marker("slow")
        is_other = item.path.name == "test_builds_for_cards.py" and not any(
            k in item.name for k in kept
        )
        if is_other or (is_slow and "builds" in item.path.name):
            item.add_marker(pytest.mark.release)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA card")
    if item.get_closest_marker("triton") and support.this_card().capability in (75, 100, 103):
        pytest.skip("Triton does not serve this card")
    if item.get_closest_marker("any_card") and support.SIMULATED:
        card = CARDS[zlib.crc32(item.nodeid.encode()) % len(CARDS)]
        if card != os.environ["SIMULATOR_CARD"]:
            pytest.skip(f"the simulated {card} runs this")
    quick_compilation.choose_for(item)


@pytest.fixture(autouse=True)
def _stop_once_the_card_is_spoilt(request):
    """After a fault, a card refuses all work, and later failures would only bury the cause."""
    yield
    if request.node.get_closest_marker("gpu"):
        try:
            jax.device_put(0).block_until_ready()
        except jax.errors.JaxRuntimeError:
            request.session.shouldstop = f"{request.node.name} spoilt the card"


@pytest.fixture(autouse=True, scope="module")
def _forget_programs():
    """JAX's caches keep thousands of programs of closed engines, which take a few MiB each."""
    yield
    if len(jax.devices()[0].client.live_executables()) > 300:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _forget_chat_warnings():
    """An engine gives each warning about a template once, and tests share engines."""
    chat_processor._PROCESSORS.clear()


@pytest.fixture
def races(monkeypatch):
    """Collects each Mosaic kernel's verdict, which the interpreter forgets at the next one."""
    callbacks = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")
    callbacks.reset_gpu_interpret_mode_state()
    verdicts, clean_up = [], callbacks._clean_up_shared_memory

    def record(token):
        verdicts.append(callbacks.get_races().races_found)
        return clean_up(token)

    monkeypatch.setattr(callbacks, "_clean_up_shared_memory", record)
    return verdicts


@pytest.fixture
def without_triton(monkeypatch):
    """Pallas as JAX 0.12.2 has it."""
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.setitem(sys.modules, "pallas_kernels.attention.triton", None)
    monkeypatch.setattr(backends, "has_triton", backends.has_triton.__wrapped__)


@pytest.fixture
def no_drafts(monkeypatch):
    """Makes a shared engine take one token a step, for tests that count steps."""
    name = "jaxllm.engine.speculation.speculator.Speculator._could_pay"
    monkeypatch.setattr(name, lambda *_: False)
    monkeypatch.setattr("jaxllm.runner.model_runner.ModelRunner.runs_bursts_of", lambda *_: False)


@pytest.fixture(scope="session")
def gpt2():
    return LLM(support.GPT2, dtype="float32", max_num_seqs=8, max_num_batched_tokens=32)


@pytest.fixture(scope="session")
def smol():
    return LLM(
        support.SMOL, dtype="float32", max_num_seqs=8, max_num_batched_tokens=32, max_model_len=512
    )


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Maps a name in `support.TINY` to its folder and transformers' model."""
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            made[name] = str(folder), support.random_checkpoint(name, folder)
        return made[name]

    return get


@pytest.fixture(scope="session")
def _paired(checkpoint):
    folder, model = checkpoint("qwen2")
    return support.tiny_llm(folder, num_gpu_blocks_override=11, max_logprobs=-1), model


@pytest.fixture
def paired(_paired):
    """A shared engine that chunks and preempts, and the same model in transformers."""
    yield _paired
    support.assert_idle(_paired[0])


@pytest.fixture(scope="session")
def dummy_folder(tmp_path_factory):
    from benchmarks.shapes import write_config

    return write_config("tiny", tmp_path_factory.mktemp("dummy"), num_hidden_layers=2)


@pytest.fixture
def dummy(dummy_folder):
    """Builds an engine for a tiny model with random weights, and without torch."""

    def build(**options):
        defaults = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "max_model_len": 256}
        defaults |= {"dtype": "float32", "load_format": "dummy", "skip_tokenizer_init": True}
        return LLM(dummy_folder, **defaults | options)

    return build
