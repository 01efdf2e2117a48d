"""Twelve things that users of other fully sharded trainers report, each as a program on unmodified models.

A program returns named tensors, which must be those that it returns in one plain process.
"""

import io
from contextlib import nullcontext

import peft
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn import functional

from tests.complaints.systems import Sharded, memory_in_use

VOCABULARY, IMAGE_TOKEN = 61, 60
LARGE = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 24, "initializer_range": 0.02}
"""42 MB, which stands out from an interpreter's own memory."""


def llama_config(**sizes):
    small = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "initializer_range": 0.1}
    return transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=2, **small | sizes)


def llama(**sizes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(llama_config(**sizes))


def generator(rank, step):
    return torch.Generator().manual_seed(1000 * step + rank)


def tokens(rank, step, shape=(2, 8)):
    return torch.randint(3, IMAGE_TOKEN, shape, generator=generator(rank, step))


def language_loss(model, rank, step):
    ids = tokens(rank, step)
    return model(ids, labels=ids).loss


def sgd(module):
    return torch.optim.SGD([p for p in module.parameters() if p.requires_grad], lr=0.1, momentum=0.9)


def backward(system, model, step, loss=language_loss):
    for rank in system.ranks:
        (loss(model, rank, step) / len(system.ranks)).backward()


def train(system, model, optimizer, steps=range(3), loss=language_loss):
    for step in steps:
        backward(system, model, step, loss)
        optimizer.step()
        optimizer.zero_grad()


def weights(system, module):
    return {name: system.whole(p) for name, p in module.named_parameters(remove_duplicate=False)}


def prepare(system, module):
    model = system.shard(module)
    return model, system.adopt(model, sgd(module))


def trained(system, module, loss=language_loss):
    train(system, *prepare(system, module), loss=loss)
    return weights(system, module)


def watch_memory(system, build, loss, spare, accumulates=False):
    """Samples a second step: in its last block's forward, or after a backward that does not sync."""
    before, samples = memory_in_use(), []
    module = build()
    model_bytes = sum(parameter.nbytes for parameter in module.parameters())
    model = system.shard(module)
    optimizer = system.adopt(model, torch.optim.SGD([p for p in module.parameters() if p.requires_grad], 0.1))
    train(system, model, optimizer, [0], loss)
    if accumulates:
        with system.no_sync(model):
            backward(system, model, 2, loss)
        samples.append(memory_in_use())
    else:
        blocks = next(each for each in module.modules() if isinstance(each, nn.ModuleList))
        blocks[-1].register_forward_pre_hook(lambda *_: samples.append(memory_in_use()))
    train(system, model, optimizer, [1], loss)
    found = weights(system, module)
    system.limit_memory(max(samples) - before, model_bytes, spare)
    return found


def different_layers(system):
    """Text-only batches in a vision model. Which ranks have an image changes with the step."""
    torch.manual_seed(0)
    vision = transformers.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=llama_config(), image_token_index=IMAGE_TOKEN
    )

    def loss(model, rank, step):
        ids = tokens(rank, step)
        if rank != step % dist.get_world_size():
            return model(ids, labels=ids).loss
        ids[:, :4] = IMAGE_TOKEN
        images = torch.randn(2, 3, 8, 8, generator=generator(rank, step))
        return model(ids, pixel_values=images, labels=ids).loss

    return trained(system, transformers.LlavaForConditionalGeneration(config), loss)


def no_wrapping_policy(system):
    """A model that does not name its blocks must still never be whole on a rank."""

    def build():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(192, 2, 768, dropout=0, batch_first=True)
        return nn.TransformerEncoder(layer, 24, enable_nested_tensor=False)

    def loss(model, rank, step):
        x, target = torch.randn(2, 1, 4, 192, generator=generator(rank, step))
        return functional.mse_loss(model(x), target)

    return watch_memory(system, build, loss, spare=0.9)


def tied_weights(system):
    module = llama(tie_word_embeddings=True)
    found = trained(system, module)
    assert module.lm_head.weight is module.model.embed_tokens.weight, "the weights are no longer tied"
    return found


def generate(system):
    """The ranks stop at different lengths, between steps."""
    module = llama()
    model, optimizer = prepare(system, module)
    found = {}
    for step in range(2):
        train(system, model, optimizer, [step])
        for rank in system.ranks:
            length = 1 + 2 * ((rank + step) % 3)
            found[f"text {step} of rank {rank}"] = system.call(
                module, type(module).generate, tokens(rank, 9, (1, 3)), max_new_tokens=length, pad_token_id=0
            )
    train(system, model, optimizer, [2])
    return found | weights(system, module)


def weight_read_outside_its_module(system):
    """A loss that takes the output layer's weight and never calls that layer, and a moving average."""
    module = llama()
    model, optimizer = prepare(system, module)

    def fused_loss(module, ids):
        hidden = module.model(ids[:, :-1]).last_hidden_state
        return functional.cross_entropy(functional.linear(hidden, module.lm_head.weight).mT, ids[:, 1:])

    def loss(model, rank, step):
        return system.call(module, fused_loss, tokens(rank, step))

    average = {name: parameter.detach().clone() for name, parameter in module.named_parameters()}
    for step in range(3):
        train(system, model, optimizer, [step], loss)
        with torch.no_grad():
            for name, parameter in module.named_parameters():
                average[name].lerp_(parameter, 0.5)
    return weights(system, module) | {f"mean {name}": system.whole(value) for name, value in average.items()}


def lora(system):
    """Frozen weights are sharded too, and get no room for gradients."""

    def build():
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights="gaussian")
        return peft.get_peft_model(llama(**LARGE), config)

    return watch_memory(system, build, short_loss, spare=0.5)


def short_loss(model, rank, step):
    ids = tokens(rank, step, (1, 4))
    return model(ids, labels=ids).loss


def no_sync_memory(system):
    return watch_memory(system, lambda: llama(**LARGE), short_loss, 0.9, True)


def state_dict(system):
    """Every rank gets ordinary whole tensors, which a later forward does not empty."""
    model, optimizer = prepare(system, llama())
    train(system, model, optimizer)
    state, file = system.state_dict(model), io.BytesIO()
    backward(system, model, 3)
    assert all(type(value) is torch.Tensor for value in state.values()), "it holds tensors of another class"
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def meta_device(system):
    """The rotary frequencies are a buffer that no state holds."""
    module = llama()
    if isinstance(system, Sharded):
        state = module.state_dict()
        with torch.device("meta"):
            module = llama()
        model = system.start(module, state)
    else:
        model = module
    train(system, model, system.adopt(model, sgd(module)))
    return weights(system, module) | dict(module.named_buffers())


def optimizer_built_early_or_late(system):
    """One that is built before sharding, and one that is built after an evaluation."""
    early, late = llama(), llama()
    optimizer = sgd(early)
    model = system.shard(early)
    train(system, model, system.adopt(model, optimizer))
    model = system.shard(late)
    with torch.no_grad():
        model(tokens(0, 9))
    train(system, model, system.adopt(model, sgd(late)))
    return weights(system, nn.ModuleDict({"early": early, "late": late}))


def accumulate(system, model, optimizers, syncs, loss=language_loss):
    for step in range(2):
        for number, sync in enumerate(syncs):
            with nullcontext() if sync else system.no_sync(model):
                backward(system, model, 10 * step + number, loss)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def accumulation(system):
    """With and without no_sync, in one step."""
    module = llama()
    model, optimizer = prepare(system, module)
    accumulate(system, model, [optimizer], [False, True, True, False, True])
    return weights(system, module)


def muon(system):
    """It must see whole matrices, once a step."""
    module = llama()
    model = system.shard(module)
    named = dict(module.named_parameters())
    groups = [
        {"params": [p for n, p in named.items() if "proj" in n], "optimizer": torch.optim.Muon, "lr": 0.02},
        {"params": [p for n, p in named.items() if "proj" not in n], "optimizer": torch.optim.AdamW},
    ]
    accumulate(system, model, system.optimizers(model, groups), [False, True, True])
    return weights(system, module)
