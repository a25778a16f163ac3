"""What `helpers.on_ranks` starts on each rank."""

import importlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist

module, function, folder = sys.argv[1:]
dist.init_process_group("gloo")
result = getattr(importlib.import_module(module), function)(Path(folder))
torch.save(result, Path(folder, f"rank{dist.get_rank()}.pt"))
dist.destroy_process_group()
