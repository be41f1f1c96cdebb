"""Every way of asking for a file's size gives the same answers."""

import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from arcaeon_instrument._internal.store import files
from arcaeon_instrument._internal.store.files import AppendFile


@pytest.fixture(params=["this system's", "absent", "forbidden", "without the fields"])
def file(request, monkeypatch):
    others = {"absent": None, "forbidden": lambda *_: -1, "without the fields": lambda *_: 0}
    if request.param in others:
        monkeypatch.setattr(files, "statx", others[request.param])
    Path("real").mkdir()
    Path("linked").symlink_to("real")
    with closing(AppendFile(Path("linked/réçu").absolute(), create_mode=0o600)) as file:
        file.append(b"12345")
        yield file


def test_another_writers_bytes_count(file):
    os.truncate(file.path, 5 << 30)
    assert file.size_now() == file.size_if_kept() == 5 << 30


def test_a_deleted_file(file):
    file.path.unlink()
    assert (file.size_now(), file.size_if_kept()) == (None, None)


def test_a_file_replaced_by_its_copy(file):
    Path("copy").write_bytes(b"12345")
    Path("copy").replace(file.path)
    assert (file.size_now(), file.size_if_kept()) == (None, None)


def test_a_link_that_now_leads_elsewhere(file):
    Path("other").mkdir()
    Path("other", file.path.name).write_bytes(b"12345")
    Path("linked").unlink()
    Path("linked").symlink_to("other")
    assert (file.size_now(), file.size_if_kept()) == (None, 5)


def test_linux_is_not_asked_for_the_times(monkeypatch):
    with closing(AppendFile(Path("file"), create_mode=0o600)) as file, monkeypatch.context() as patch:
        file.append(b"123")
        asked = []
        for name, real in (("stat", os.stat), ("fstat", os.fstat)):
            patch.setattr(os, name, lambda what, real=real: asked.append(what) or real(what))
        assert file.size_now() == file.size_if_kept() == 3
    assert bool(asked) == (sys.platform != "linux")
