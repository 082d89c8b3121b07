"""Saving a file while others do."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardplan import files


@pytest.mark.parametrize("names", [["plan.json"] * 2, ["a.json", "b" * 250]], ids=["one", "two"])
def test_writers_with_one_process_id_save_at_the_same_moment(tmp_path, monkeypatch, names):
    """Each has written its draft before either puts it in place."""
    both_written, replace = threading.Barrier(2, timeout=30), Path.replace

    def replace_together(draft, target):
        both_written.wait()
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", replace_together)
    paths, contents = [tmp_path / name for name in names], [b"a" * 10_000, b"b" * 10]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(files.write, paths, contents))
    assert set(tmp_path.iterdir()) == set(paths)
    saved = {path.read_bytes() for path in paths}
    assert saved <= set(contents) and len(saved) == len(set(names))
