"""Fetching FineWeb, from a Hub on the loopback address."""

import os
import shutil
import subprocess
import sys
import time

from helpers import ROOT, run, write_shard

from speedrun.data.shards import shard_header


def test_fetch_downloads_only_what_is_missing(tmp_path, hub):
    for name in ("val_000000", "train_000001", "train_000002"):
        hub.files[f"/datasets/kjj0/fineweb10B-gpt2/resolve/main/fineweb_{name}.bin"] = shard_header(2) + b"\1\0\2\0"
    write_shard(tmp_path / "data/fineweb10B/fineweb_train_000001.bin", [7])
    done = run(sys.executable, "-m", "speedrun", "data", "fetch", 2, cwd=tmp_path, **hub.env)
    assert done.returncode == 0 and "Fetching 2 FineWeb shards (0.4 GB)" in done.stdout, done.stderr
    assert sorted(hub.downloads) == ["fineweb_train_000002.bin", "fineweb_val_000000.bin"]
    assert len(list(tmp_path.glob("data/fineweb10B/*.bin"))) == 3
    done = run(sys.executable, "-m", "speedrun", "data", "fetch", 3, cwd=tmp_path, **hub.env)
    assert done.returncode == 2 and "could not download fineweb_train_000003.bin" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_killed_download_leaves_no_part_and_the_next_call_goes_on(tmp_path, hub):
    names = [f"fineweb_{name}.bin" for name in ("val_000000", "train_000001", "train_000002")]
    whole = shard_header(5000) + b"\1\0" * 5000
    hub.files |= {f"/datasets/kjj0/fineweb10B-gpt2/resolve/main/{name}": whole for name in names}
    (folder := tmp_path / "fineweb10B").mkdir()
    (folder / names[1]).write_bytes(whole[:-2])
    script, hub.stalls_in = shutil.copy(ROOT / "data/cached_fineweb10B.py", tmp_path), names[2]
    with subprocess.Popen([sys.executable, script, "2"], env=os.environ | hub.env) as process:
        while not (hub.stalled.wait(0.02) and sum(path.read_bytes() == whole for path in folder.glob("*.bin")) == 2):
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert not (folder / names[2]).exists()
    hub.stalls_in, hub.downloads = None, []
    assert run(sys.executable, script, 2, **hub.env).returncode == 0 and hub.downloads == [names[2]]
    assert {path.name: path.read_bytes() for path in folder.glob("[!.]*")} == dict.fromkeys(names, whole)
