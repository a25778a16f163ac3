"""Downloads from the Hugging Face Hub: the benchmark's shards and GPT-2's vocabulary."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import hf_hub_download

from speedrun.catalogue import FINEWEB_TRAIN_SHARDS
from speedrun.refusal import Refusal
from speedrun.shards import SHARD_TOKENS, fineweb_names, map_shard

FINEWEB_REPOSITORY = "kjj0/fineweb10B-gpt2"
PARALLEL_DOWNLOADS = 4


def download(repository: str, name: str, kind: str = "model", folder: Path | None = None) -> Path:
    try:
        return Path(hf_hub_download(repository, name, repo_type=kind, local_dir=folder))
    except Exception as error:  # the client passes on the errors of whichever HTTP library it is built on
        cause = str(error).strip().partition("\n")[0]
        raise Refusal(f"could not download {name} from {repository} on huggingface.co: {cause}") from None


def fetch_fineweb(train_shards: int, folder: Path) -> None:
    """The validation shard and the first training shards. Those that are there already are used as they are."""
    if train_shards > FINEWEB_TRAIN_SHARDS:
        raise Refusal(f"FineWeb has {FINEWEB_TRAIN_SHARDS} training shards, not {train_shards}.")
    missing = [name for name in fineweb_names(train_shards) if not (folder / name).exists()]
    if missing:
        gigabytes = len(missing) * 2 * SHARD_TOKENS / 1e9
        print(f"Fetching {len(missing)} FineWeb shards ({gigabytes:.1f} GB) into {folder}", flush=True)
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        for path in pool.map(lambda name: download(FINEWEB_REPOSITORY, name, "dataset", folder), missing):
            map_shard(path)
