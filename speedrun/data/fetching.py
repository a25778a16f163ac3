"""Downloads from the Hugging Face Hub: the benchmark's shards and GPT-2's vocabulary."""

import shutil
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import hf_hub_download
from tqdm import tqdm

from speedrun.data.shards import FINEWEB_TRAIN_SHARDS, SHARD_TOKENS, VOCABULARIES, fineweb_names, map_shard
from speedrun.data.sources import check_tokens
from speedrun.disk import check_room, locked
from speedrun.errors import Refusal

FINEWEB_REPOSITORY = "kjj0/fineweb10B-gpt2"
SHARD_BYTES = 2 * SHARD_TOKENS
PARALLEL_DOWNLOADS = 4
STAGING = ".downloading"


def download(repository: str, name: str, kind: str = "model", folder: Path | None = None) -> Path:
    try:
        return Path(hf_hub_download(repository, name, repo_type=kind, local_dir=folder))
    except Exception as error:  # the client passes on the errors of whichever HTTP library it is built on
        cause = str(error).strip().partition("\n")[0]
        raise Refusal(f"could not download {name} from {repository} on huggingface.co: {cause}") from None


def is_whole(path: Path) -> bool:
    try:
        map_shard(path)
    except (Refusal, FileNotFoundError):
        return False
    return True


def missing_shards(train_shards: int, folder: Path) -> list[str]:
    """Of the validation shard and the first training shards, those that are absent or damaged."""
    if train_shards > FINEWEB_TRAIN_SHARDS:
        raise Refusal(f"FineWeb has {FINEWEB_TRAIN_SHARDS} training shards, not {train_shards}.")
    return [name for name in fineweb_names(train_shards) if not is_whole(folder / name)]


def fetch_shard(name: str, folder: Path) -> None:
    """It gets its name only once it has been checked."""
    path = download(FINEWEB_REPOSITORY, name, "dataset", folder / STAGING)
    try:
        check_tokens(path, VOCABULARIES["gpt2"].padded_size)
        path.replace(folder / name)
    finally:
        path.unlink(missing_ok=True)


def fetch_fineweb(train_shards: int, folder: Path) -> None:
    """Shards that are there already are used as they are. Nodes that share the folder take turns."""
    if not missing_shards(train_shards, folder):
        return
    with locked(folder, "fetching into", wait=True):
        missing = missing_shards(train_shards, folder)
        shutil.rmtree(folder / STAGING, ignore_errors=True)  # the client never goes on with a killed call's part
        print(f"Fetching {len(missing)} FineWeb shards ({len(missing) * SHARD_BYTES / 1e9:.1f} GB) into {folder}")
        for name in (name for name in missing if (folder / name).exists()):
            print(f"{folder / name} is damaged, and will be replaced.")
        sys.stdout.flush()
        check_room(folder, len(missing) * SHARD_BYTES, "the shards")
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            list(tqdm(pool.map(lambda name: fetch_shard(name, folder), missing), total=len(missing), unit="shard"))
        shutil.rmtree(folder / STAGING, ignore_errors=True)


def fetch(options: Namespace) -> None:
    fetch_fineweb(options.shards, options.out)
    print(f"{options.out} holds the validation shard and the first {options.shards} training shards.")
