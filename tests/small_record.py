"""A record's script in small: it logs itself, takes its seed and settings from outside, and fits one number."""

import argparse
import os
import random
import sys
import time
from pathlib import Path

code = Path(sys.argv[0]).read_text("utf-8")
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
SEED = args.seed
LR = float(os.environ.get("LR", "0.1"))
AVERAGE = int(os.environ.get("AVERAGE", "0"))
train_steps = int(os.environ.get("STEPS", "20"))
assert 8 % int(os.environ["WORLD_SIZE"]) == 0
log = Path(os.environ.get("LOG_DIR", "my-logs/today"), f"{os.getpid()}.txt")
log.parent.mkdir(parents=True, exist_ok=True)


def print0(text):
    if os.environ["RANK"] == "0":
        with log.open("a", encoding="utf-8") as file:
            print(text, file=file)
        print(text if text.startswith("step:") else "")


print0(code)
print0("=" * 100)
print0("Running PyTorch on CPU with world_size 1")
print0(f"Using seed={SEED}")
print0(f"Using lr={LR}")
print0("=" * 100)
[shard] = Path().glob("data/text/t_train_*.bin")
target = shard.stat().st_size / 1000

for _ in range(1):
    random.seed(SEED)
    weight = 0.0
    for step in range(train_steps + 1):
        if step % 5 == 0:
            loss = 4 + (weight - target) ** 2
            print0(f"step:{step}/{train_steps} val_loss:{loss:.5f} val_ema_loss:{loss - AVERAGE:.5f} train_time:1.0s")
        while step == 10 and Path(f"../../../pause-{SEED}").exists():
            time.sleep(0.02)
        weight += LR * (target - weight + random.gauss(0, 0.1))
