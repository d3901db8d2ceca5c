from types import SimpleNamespace

import pytest

from fedplat.clients.engines import allocator


@pytest.mark.parametrize(
    ("chunk_mb", "library", "variables", "kept"),
    [
        (100, "glibc", {}, 200 * 10**6),
        (10**5, "glibc", {}, 300 * 10**6),
        (48, "glibc", {}, None),
        (100, "", {}, None),
        (100, "glibc", {"MALLOC_TRIM_THRESHOLD_": "0"}, None),
        (100, "glibc", {"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=0"}, None),
    ],
)
def test_only_large_chunks_raise_a_limit_that_the_user_has_not_set(monkeypatch, chunk_mb, library, variables, kept):
    limits = {}
    monkeypatch.setattr(allocator, "os", SimpleNamespace(environ=variables))
    monkeypatch.setattr(allocator, "platform", SimpleNamespace(libc_ver=lambda: (library, "")))
    monkeypatch.setattr(allocator, "ctypes", SimpleNamespace(CDLL=lambda _: SimpleNamespace(mallopt=limits.setdefault)))
    allocator.keep_freed_memory(chunk_mb)
    assert limits.get(allocator._M_TRIM_THRESHOLD) == kept
