"""The library's cache. A stand-in for the kernels' source keeps each build short."""

import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import jaxlib.version
import pytest

from pallas_kernels.native import build
from tests.support import needs_compiler

pytestmark = needs_compiler


@pytest.fixture
def source(tmp_path, monkeypatch):
    (folder := tmp_path / "source files").mkdir()
    (file := folder / "kernels.cc").write_text('extern "C" int jaxllm_self_check() { return 7; }')
    monkeypatch.setattr(build, "SOURCE", folder)
    return file


@pytest.fixture
def cache(tmp_path, source):
    return tmp_path / "a [cache]; $HOME"


def test_a_library_is_built_once(cache):
    assert build.load(cache).jaxllm_self_check() == 7
    [library] = cache.iterdir()
    built = library.stat()
    assert build.load(cache).jaxllm_self_check() == 7
    assert [path.stat().st_ino for path in cache.iterdir()] == [built.st_ino]


def test_the_source_jaxlib_the_compiler_and_the_processor_each_key_the_cache(
    cache, source, tmp_path, monkeypatch
):
    # The same command then predefines other macros, as it would on another processor.
    (flags := tmp_path / "flags").write_text("")
    monkeypatch.setenv("CXX", shlex.join([*build.compiler(), f"@{flags}"]))
    changes = [
        lambda: None,
        lambda: source.write_text(source.read_text() + "\n"),
        lambda: monkeypatch.setattr(jaxlib.version, "__version__", "99"),
        lambda: flags.write_text("-DANOTHER_FEATURE"),
        lambda: monkeypatch.setenv("CXX", shlex.join([*build.compiler(), "-g"])),
    ]
    for count, change in enumerate(changes, 1):
        change()
        build.load(cache)
        assert len(list(cache.iterdir())) == count


@pytest.mark.parametrize("kept", [0, 0.3, 0.9])
def test_a_spoilt_file_is_built_again(cache, tmp_path, kept):
    build.load(tmp_path / "first")  # A library that is open must not be changed.
    [whole] = (tmp_path / "first").iterdir()
    cache.mkdir()
    (cache / whole.name).write_bytes(whole.read_bytes()[: int(kept * whole.stat().st_size)])
    assert build.load(cache).jaxllm_self_check() == 7
    assert [path.stat().st_size for path in cache.iterdir()] == [whole.stat().st_size]


def test_builds_at_the_same_time_leave_one_whole_file(cache):
    with ThreadPoolExecutor(4) as threads:
        libraries = list(threads.map(build.load, [cache] * 4))
    assert [library.jaxllm_self_check() for library in libraries] == [7] * 4
    assert len(list(cache.iterdir())) == 1


def test_a_folder_that_cannot_be_written_is_done_without(source):
    assert build.load(source / "below a file").jaxllm_self_check() == 7


def test_each_failure_names_its_cause(cache, source, monkeypatch):
    source.write_text(source.read_text().replace("7", "0"))
    with pytest.raises(build.BuildError, match="disagree with plain arithmetic"):
        build.load(cache)
    source.write_text("#error no good")
    with pytest.raises(build.BuildError, match=r"failed: .*no good"):
        build.load(cache)
    monkeypatch.setattr(build, "_SECONDS", 0.2)
    monkeypatch.setenv("CXX", shlex.join([sys.executable, "-c", "import time; time.sleep(60)"]))
    with pytest.raises(build.BuildError, match="timed out"):
        build.load(cache)
    monkeypatch.setenv("CXX", "'g++")
    with pytest.raises(build.BuildError, match="CXX holds no command"):
        build.load(cache)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(build.BuildError, match=r"no C\+\+ compiler"):
        build.load(cache)
