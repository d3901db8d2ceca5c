"""Where the kernels come from, on a source of one line. tests/end_to_end/test_installed.py tries real wheels."""

from pathlib import Path

import pytest

from fedplat.clients.engines.batched import native


@pytest.fixture
def source(tmp_path, monkeypatch):
    (file := tmp_path / "answer.c").write_text("int answer(void) { return LANES; }")
    monkeypatch.setattr(native, "_SOURCES", [file])
    monkeypatch.setattr(native, "SHIPPED", tmp_path / "built")
    monkeypatch.setenv("FEDPLAT_CACHE", str(tmp_path / "cache"))
    native.SHIPPED.mkdir()
    return file


def test_shipped_and_cached_kernels_need_no_compiler(source, monkeypatch):
    native.Target(4).compile_into(native.SHIPPED)
    native.build(8)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert [native.build(lanes).library.answer() for lanes in (4, 8)] == [4, 8]
    with pytest.raises(native.Unavailable, match="no kernels built for this machine, and there is no C compiler"):
        native.build(16)


def test_neither_is_taken_once_the_source_has_changed(source):
    native.Target(4).compile_into(native.SHIPPED)
    native.build(8)
    source.write_text("int answer(void) { return -LANES; }")
    assert [native.build(lanes).library.answer() for lanes in (4, 8)] == [-4, -8]


def test_a_shipped_library_that_does_not_load_is_built_again(source):
    Path(native.SHIPPED, native.Target(4).file_name()).write_text("for another system")
    assert native.build(4).library.answer() == 4


def test_a_failed_build_quotes_the_compiler(source):
    source.write_text("#error out of order")
    with pytest.raises(native.Unavailable, match=r"could not build them \(.*out of order"):
        native.build(4)
