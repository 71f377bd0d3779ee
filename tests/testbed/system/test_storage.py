"""Results and the cache on a disk that is full or read-only, and under a kill."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

import pytest

from notation import InputError, RunError
from testbed import Results, load
from testbed.commands.report import make_reports
from testbed.system import cache
from testbed.system.output_folder import claim
from testbed.system.progress import View


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_full_or_read_only_disk_is_named_and_leaves_results_whole(small, tmp_path, in_seal):
    def fill(room):
        (tmp_path / "filler").write_bytes(b"")
        (tmp_path / "filler").write_bytes(bytes(shutil.disk_usage(tmp_path).free - room))

    def trial():
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", tmp_path], check=True)
        earlier = contents(load(small).run("simulate", tmp_path / "earlier", quiet=True).folder)
        pages = {path: -(-len(content) // 4096) * 4096 for path, content in earlier.items()}
        recording = sum(size for path, size in pages.items() if path.suffix in (".parquet", ".json", ".yaml"))
        for room, kept in ((recording // 2, False), (recording + 4096, True), (sum(pages.values()) - 8192, True)):
            fill(room)
            with pytest.raises(RunError, match=r"later: cannot save \(No space left on device\); make room"):
                load(small).run("simulate", tmp_path / "later", quiet=True)
            assert (tmp_path / "later").exists() == kept
            if kept:
                assert len(Results(tmp_path / "later").table("scores"))
                assert not (tmp_path / "later/report.html").exists()
                (tmp_path / "filler").unlink()
                assert make_reports([tmp_path / "later"], None, View()).stat().st_size > 1e6
                shutil.rmtree(tmp_path / "later")

        os.environ["TESTBED_CACHE"] = str(tmp_path / "cache")
        fill(4096)
        assert cache.remember("a" * 32, lambda: bytes(9000)) == bytes(9000)
        assert [*cache.folder().iterdir()] == []

        subprocess.run(["mount", "-o", "remount,ro", tmp_path], check=True)
        assert cache.remember("a" * 32, lambda: 1) == 1
        with pytest.raises(InputError, match=r"later: cannot write there \(Read-only file system\); choose another"):
            load(small).run("simulate", tmp_path / "later", quiet=True)
        assert contents(tmp_path / "earlier") == earlier

    in_seal(trial)


def test_a_kill_in_mid_write_leaves_no_results_and_a_folder_that_can_be_used(small, tmp_path):
    earlier = contents(load(small).run("simulate", tmp_path / "earlier", quiet=True).folder)
    program = (  # the kernel kills it when a file grows past 8 kB
        "import resource as r, signal, sys, testbed; signal.signal(signal.SIGXFSZ, signal.SIG_DFL);"
        "r.setrlimit(r.RLIMIT_CORE, (0, 0)); r.setrlimit(r.RLIMIT_FSIZE, (8000, 8000));"
        "testbed.load(sys.argv[1]).run('simulate', sys.argv[2], quiet=True)"
    )
    assert subprocess.run([sys.executable, "-B", "-c", program, small, tmp_path / "cut"]).returncode == -signal.SIGXFSZ
    assert 8000 in map(len, contents(tmp_path / "cut").values())
    with pytest.raises(InputError, match="not a finished run"):
        Results(tmp_path / "cut")
    assert load(small).run("simulate", tmp_path / "cut", quiet=True).valid
    assert [*(tmp_path / "cut").glob(".*")] == []
    assert contents(tmp_path / "earlier") == earlier


def test_one_folder_takes_one_run_at_a_time(tmp_path):
    with claim(tmp_path, "a"), pytest.raises(InputError, match="another run is writing"), claim(tmp_path, "b"):
        pass


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b.replace(b"first", b"worst")])
def test_a_damaged_cache_entry_is_rebuilt(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("TESTBED_CACHE", str(tmp_path))
    cache.remember("a" * 32, lambda: "first")
    [entry] = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [cache.remember("a" * 32, lambda made=made: made) for made in ("second", "third")] == ["second", "second"]


def test_runs_that_need_the_same_entries_split_the_work(tmp_path, monkeypatch):
    monkeypatch.setenv("TESTBED_CACHE", str(tmp_path))
    begun, finish, made = Event(), Event(), []
    with ThreadPoolExecutor() as other:
        other.submit(cache.remember, "a", lambda: (begun.set(), finish.wait(20), "theirs")[-1])
        begun.wait(20)
        cache.share(partial(cache.remember, key, partial(made.append, key)) for key in "ab")
        assert made == ["b"] and not (tmp_path / "a").exists()
        finish.set()
        assert cache.remember("a", lambda: "ours") == "theirs"
