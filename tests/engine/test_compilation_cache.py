"""The folder of compiled programs stays within its limit."""

import os

from jaxllm.runner.compilation import compilation_cache


def test_the_programs_that_were_used_longest_ago_are_deleted(tmp_path, monkeypatch):
    (folder := tmp_path / "jaxllm").mkdir()
    for name, used in {"a-cache": 3, "b-cache": 1, "c-cache": 2, "kernels.so": 0}.items():
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (used, 9 - used))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compilation_cache, "_MOST_BYTES", 250)
    monkeypatch.setattr(compilation_cache, "_chosen", lambda: None)
    monkeypatch.setattr(compilation_cache.compilation_cache, "set_cache_dir", lambda _: None)
    compilation_cache.enable_compilation_cache()
    assert sorted(os.listdir(folder)) == ["a-cache", "c-cache", "kernels.so"]
