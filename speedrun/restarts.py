"""Let ranks that torchrun has restarted find each other, and not the ranks that went before them."""

import os
import time
from typing import Any
from uuid import uuid4

import torch.distributed as dist


def unused_prefix(store: dist.Store, rank: int, ranks: int) -> str:
    """Rank 0 answers each numbered question until all have heard. Nodes need not agree on the count of restarts."""
    if rank:
        prefix = store.get(f"speedrun/answer-{store.add('speedrun/asked', 1)}").decode()
        store.add(prefix, 1)
        return prefix
    prefix, answered = str(uuid4()), 0
    while store.add(prefix, 0) < ranks - 1:
        asked = store.add("speedrun/asked", 0)
        for question in range(answered + 1, asked + 1):
            store.set(f"speedrun/answer-{question}", prefix)
        answered = asked
        time.sleep(0.005)
    return prefix


def fresh_meeting() -> dict[str, Any]:
    """Arguments for `init_process_group`. torchrun's store outlives a restart, with the old ranks' addresses in it."""
    if os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return {}
    store, rank, ranks = next(dist.rendezvous("env://"))
    return {"store": dist.PrefixStore(unused_prefix(store, rank, ranks), store), "rank": rank, "world_size": ranks}
