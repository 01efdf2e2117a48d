"""torchrun --nproc-per-node 2 examples/transformers_trainer.py"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from gradslab.integrations.transformers import use_gradslab

counting = [{"input_ids": ids, "labels": ids} for ids in torch.arange(512 * 16).view(-1, 16) % 61]
config = GPT2Config(vocab_size=64, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
arguments = TrainingArguments(
    "runs/transformers",
    use_cpu=not torch.accelerator.is_available(),
    gradient_accumulation_steps=2,
    learning_rate=3e-3,
    max_steps=40,
    logging_steps=10,
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=counting)
use_gradslab(trainer, shard=True)
trainer.train()
trainer.accelerator.end_training()
