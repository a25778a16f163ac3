"""Train a small Hugging Face GPT-2 on the bytes of Python's own documentation, with NewtonMuon.

pip install transformers accelerate
python examples/gpt2_trainer.py [STEPS]    # or under torchrun
"""

import sys
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from optimizers import NewtonMuon

torch.manual_seed(0)
text = torch.tensor(list("".join(topics.values()).encode()))
rows = [{"input_ids": row, "labels": row} for row in text.unfold(0, 64, 64)]
config = GPT2Config(vocab_size=256, n_positions=64, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)

optimizer = NewtonMuon(model, adamw_lr=0.005)
print(optimizer)

with tempfile.TemporaryDirectory() as folder:
    steps = int(sys.argv[1]) if sys.argv[1:] else 200
    arguments = TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=16, report_to="none", use_cpu=not torch.cuda.is_available()
    )
    trainer = Trainer(model, arguments, train_dataset=rows[64:], eval_dataset=rows[:64], optimizers=(optimizer, None))
    trainer.train()
    print(f"validation loss: {trainer.evaluate()['eval_loss']:.3f}")
