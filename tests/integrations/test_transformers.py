"""Transformers' Trainer on 2 ranks, with accumulation and clipping, against the same with its stock DDP."""

import gc
import math
import os
import re
import signal
from importlib.util import find_spec

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import gradslab
from gradslab.ddp.handle import reducer_of
from gradslab.integrations.transformers import use_gradslab
from tests.core.support import Stack, assert_same_weights, batch, loss_of, rank
from tests.integrations.test_accelerate import STOCK, adamw, assert_pickles_plainly, give_scaler, reductions
from tests.ranks import Job

STEPS, WEIGHTS_TOO = 4, "optim_grads_params"
TEXT = [{"input_ids": ids, "labels": ids} for ids in (batch(0, shape=(32, 6)).abs() * 10).long()]
ROWS = [{"x": x} for x in batch(0, shape=(32, 8))]


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, pad_token_id=47, **sizes)
    )


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    return get_peft_model(
        model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )


class Task(nn.Module):
    factor = 1.0

    def __init__(self, body=None):
        super().__init__()
        self.body, self.head = body or Stack(2), nn.Linear(8, 1)

    def forward(self, x):
        return {"loss": self.factor * loss_of(self.head(self.body(x)) - x[:, :1])}


def new_trainer(shard, model, folder, given=(), kind=None, **settings):
    from transformers import PrinterCallback, Seq2SeqTrainingArguments, Trainer

    usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": STEPS}
    usual |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.1}
    usual |= {"warmup_steps": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    arguments = Seq2SeqTrainingArguments(str(folder), use_cpu=True, **usual | settings)
    data = TEXT if hasattr(model, "config") else ROWS
    trainer = (kind or Trainer)(model, arguments, train_dataset=data, eval_dataset=data[:5], **dict(given))
    trainer.remove_callback(PrinterCallback)
    return trainer if shard is STOCK else use_gradslab(trainer, shard=shard)


def logged(trainer):
    names = "grad_norm", "learning_rate", "eval_loss"
    return torch.tensor(
        [entry[name] for entry in trainer.state.log_history for name in names if name in entry]
    )


def assert_same_run(trainer, expected, **tolerances):
    torch.testing.assert_close(logged(trainer), logged(expected), **tolerances or {"rtol": 1e-4, "atol": 0})
    assert_same_weights(trainer.model, expected.model, **tolerances)


def files(checkpoint):
    (weights,) = checkpoint.glob("*.safetensors")
    optimizer = torch.load(checkpoint / "optimizer.pt", weights_only=True)
    return safetensors.torch.load_file(weights), optimizer["state"]


def check_resuming(folder, build, runs, **settings):
    settings |= {"save_strategy": "steps", "save_steps": 2}
    expected = new_trainer(STOCK, build(), folder / "stock", **settings)
    expected.train()
    assert logged(expected)[0] > expected.args.max_grad_norm
    for first, second in runs:
        trainer = new_trainer(first, build(), path := folder / str(first), **settings)
        trainer.train()
        dist.barrier()
        assert isinstance(trainer.optimizer.optimizer, gradslab.DistributedOptimizer) == bool(first)
        assert isinstance(first, str) or reductions(trainer.model) == STEPS
        assert_same_run(trainer, expected)
        saved, wanted = (files(each / "checkpoint-2") for each in (path, folder / "stock"))
        torch.testing.assert_close(saved, wanted)
        if not settings.get("gradient_checkpointing"):  # which leaves a local function on the model
            assert_pickles_plainly(trainer.model)
        trainer = new_trainer(second, build(), folder / "resumed", **settings)
        trainer.train(resume_from_checkpoint=str(path / "checkpoint-2"))
        assert_same_run(trainer, expected)


def assert_like_stock(script, shardings, **tolerances):
    expected = script(STOCK)
    for shard in shardings:
        assert_same_run(script(shard), expected, **tolerances)


def check_stages(folder):
    def grown(shard):
        new_trainer(shard, model := llama(), folder, max_steps=2).train()
        torch.manual_seed(2)
        model.resize_token_embeddings(56, mean_resizing=False)
        new_trainer(shard, model, folder, max_steps=2).train()
        (trainer := new_trainer(shard, with_lora(model), folder, max_steps=2)).train()
        return trainer

    def new_head(shard):
        tasks = [Task(body := Stack(2)), Task(body)]
        for task in tasks:
            (trainer := new_trainer(shard, task, folder, max_grad_norm=0, optim="adafactor")).train()
        trainer.train()  # with the optimizer's state so far
        return trainer

    assert_like_stock(grown, [True, WEIGHTS_TOO])
    assert_like_stock(new_head, [False, True, WEIGHTS_TOO])


def check_evaluation(folder):
    from transformers import Seq2SeqTrainer

    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True, "eval_on_start": True}
    found = []

    def script(shard):
        trainer = new_trainer(shard, llama(), folder / str(shard), kind=Seq2SeqTrainer, **settings)
        if shard is not STOCK:  # after this, Accelerate itself would not wrap the model
            trainer.evaluate()
        trainer.train()
        assert trainer.state.best_global_step == 2
        trainer.args.predict_with_generate = True
        found.append(trainer.predict(TEXT[:3], max_new_tokens=2).predictions.tolist())
        return trainer

    assert_like_stock(script, [True, WEIGHTS_TOO])
    assert found[0] == found[1] == found[2]


def check_searches_and_own_optimizer(folder):
    class Greedy(Task):
        def forward(self, x):
            def run_out(gradient):
                raise RuntimeError("CUDA out of memory.")

            hidden = self.body(x)
            if len(x) > 2:
                hidden.register_hook(run_out)
            return {"loss": loss_of(self.head(hidden) - x[:, :1])}

    def searching(shard):
        size = {"per_device_train_batch_size": 2 if shard is STOCK else 3, "gradient_accumulation_steps": 1}
        (trainer := new_trainer(shard, Greedy(), folder, auto_find_batch_size=True, **size)).train()
        return trainer

    def anew(shard):
        trainer = new_trainer(shard, None, folder, {"model_init": lambda: Task()})
        trainer.train()
        trainer.create_accelerator_and_postprocess()  # as each trial of a search does
        trainer.train()
        assert shard is STOCK or reductions(trainer.model) == STEPS
        return trainer

    def own(shard):
        optimizer = adamw((model := Task()).parameters())
        if shard is None:
            optimizer = gradslab.DistributedOptimizer(gradslab.attach(model), optimizer)
        given, path = {"optimizers": (optimizer, None)}, folder / str(shard)
        trainer = new_trainer(shard, model, path, given, save_strategy="steps", save_steps=2)
        trainer.train()
        dist.barrier()
        trainer.train(resume_from_checkpoint=str(path / "checkpoint-2"))
        return trainer

    assert_like_stock(searching, [False, True, WEIGHTS_TOO])
    assert_like_stock(anew, [True])
    assert_like_stock(own, [None, True])


def check_scaler(folder):
    from transformers import TrainerCallback

    def script(shard):
        class Overflows(TrainerCallback):
            def on_step_begin(self, args, state, control, model, **kwargs):
                switch_on()
                model.factor = torch.inf if (state.global_step, rank()) == (1, 1) else 1.0

        path = folder / str(shard)
        for checkpoint in (None, str(path / "checkpoint-3")):
            trainer = new_trainer(
                shard, Task(), path, {"callbacks": [Overflows()]}, save_strategy="steps", save_steps=3
            )
            switch_on = give_scaler(trainer.accelerator)
            trainer.train(checkpoint)
            dist.barrier()
        assert trainer.accelerator.scaler.get_scale() == 2**16  # halved, and two steps later doubled
        assert not math.isfinite(trainer.state.log_history.pop(1)["grad_norm"])
        return trainer

    assert_like_stock(script, [True])


def check_compile_and_autocast(folder):
    from accelerate.state import AcceleratorState

    def script(shard):
        AcceleratorState._reset_state()  # it would keep the earlier precision
        settings = {"bf16": True, "torch_compile_backend": "eager", "ddp_bucket_cap_mb": 2}
        trainer = new_trainer(shard, Task(), folder, max_steps=2, **settings)
        for _ in range(2):
            trainer.train()
        assert hasattr(trainer.model_wrapped, "_orig_mod")
        assert shard is STOCK or reducer_of(trainer.model).bucket_cap_mb == 2
        assert_pickles_plainly(trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False))
        return trainer

    assert_like_stock(script, [True], rtol=1e-3, atol=1e-5)


def check_all(folder):
    import peft  # noqa: F401
    from transformers import TrainerCallback

    new_trainer(STOCK, llama(), folder)
    gc.freeze()  # each train() collects
    check_resuming(folder / "full", llama, [(True, True), (WEIGHTS_TOO, STOCK)])
    runs = (False, "optim_grads"), ("optim_grads", WEIGHTS_TOO)
    check_resuming(folder / "recomputed", llama, runs, gradient_checkpointing=True)
    check_resuming(folder / "lora", lambda: with_lora(llama()), [(True, True), (WEIGHTS_TOO, WEIGHTS_TOO)])
    check_stages(folder / "stages")
    check_evaluation(folder / "evaluation")
    check_searches_and_own_optimizer(folder / "own")
    check_scaler(folder / "scaler")
    check_compile_and_autocast(folder / "compiled")
    print("checked")

    class Dies(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 1 and rank() == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    new_trainer(True, Task(), folder, {"callbacks": [Dies()]}, bf16=True).train()


@pytest.mark.skipif(
    not (find_spec("accelerate") and find_spec("peft")), reason="Accelerate or PEFT is missing"
)
def test_like_the_stock_ddp_and_then_a_dead_rank_is_named(tmp_path):
    with Job(2, check_all, tmp_path, start_group=False, env={"HF_HUB_OFFLINE": "1"}) as job:
        assert job.wait(200) == [-signal.SIGKILL, 1], job.output()
        assert all("checked" in job.stdout(each) for each in range(2)), job.output()
        assert re.search("rank 0 .* died; last seen at step 1", job.stderr(1)), job.output()
