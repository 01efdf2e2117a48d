"""Models that are built on the meta device, against ordinary builds from the same seed."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradslab
from gradslab import CheckpointError, DistributedOptimizer, LocalDDP, ReplicaError, UsageError
from gradslab.ddp.meta.paging import Page
from tests.ranks import device, run_ranks

FULL = "optim_grads_params"


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.empty(8), persistent=False)
        self.register_buffer("places", torch.empty(8, dtype=torch.int64))
        self.reset_parameters()

    def reset_parameters(self):
        self.angles = torch.linspace(0, 1, 8, device=self.angles.device)
        self.places.copy_(torch.arange(8))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.table = nn.Embedding(16, 8, padding_idx=0), Table()
        self.blocks = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12)))
        self.head = nn.Linear(8, 16, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens) + self.table.angles))


def built(build=Net, where="meta", seed=0):
    torch.manual_seed(seed)
    with torch.device(where):
        return build()


def wrap(module, strategy=FULL, **options):
    torch.manual_seed(dist.get_rank())
    return LocalDDP(module, sharding_strategy=strategy, **options)


def assert_same(model, plain):
    ours = model.state_dict() | dict(model.module.named_buffers())
    theirs = plain.state_dict() | dict(plain.named_buffers())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def revisits(net):
    """Comes back to parameters that it has left, and reads one to set another."""
    for parameter in net.parameters():
        nn.init.trunc_normal_(parameter, std=0.5, a=-1, b=1)
    net.blocks[0].weight.data.mul_(3)
    net.blocks[1].weight.data = net.blocks[2].weight.t() + 1
    net.embedding.weight[0].zero_()
    net.table.reset_parameters()


def starts(folder):
    plain = built(where=device())
    for strategy in (FULL, "optim_grads"):
        module = built()
        stock = torch.optim.SGD(module.parameters(), lr=0.1)
        model = wrap(module, strategy)
        assert_same(model, plain)
        assert module.head.weight is module.embedding.weight is stock.param_groups[0]["params"][0]
    assert torch.initial_seed() == dist.get_rank()

    gradslab.save_checkpoint(folder, model, iteration=1)
    for weights in (gradslab.open_weights(folder), built(where=device()).state_dict()):
        torch.manual_seed(9)
        assert_same(LocalDDP(built(), sharding_strategy=FULL, initial_weights=weights), plain)

    torch.manual_seed(0)
    with torch.no_grad():
        revisits(plain)
    held, pages, allocate = [], set(), Page.allocate

    def counting(page):
        allocate(page)
        pages.add(page)
        held.append(sum(each.storage.nbytes() for each in pages))

    def watched(net):
        Page.allocate = counting
        revisits(net)
        Page.allocate = allocate

    model = wrap(built(), initial_weights=watched)
    assert_same(model, plain)
    whole = sum(each.nbytes for each in plain.parameters())
    assert whole / dist.get_world_size() <= max(held) <= whole * (1 / dist.get_world_size() + 0.25)

    tokens = torch.arange(16, device=device())
    for net, optimizer in (
        (model, DistributedOptimizer(model, torch.optim.SGD, lr=0.01)),
        (plain, torch.optim.SGD(plain.parameters(), lr=0.01)),
    ):
        net(tokens).tanh().mean().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def large_tensors():
    """On a CPU they have mappings of their own, and travel in pieces."""

    def build():
        return nn.Sequential(nn.Linear(1100, 1000), nn.Conv2d(200, 200, 3)).to(
            memory_format=torch.channels_last
        )

    def scheme(net):
        for layer in net:
            layer.reset_parameters()
        net[0].weight.data.mul_(2)

    plain = built(build, device())
    torch.manual_seed(0)
    scheme(plain)
    assert_same(wrap(built(build), initial_weights=scheme), plain)


def refusals():
    def with_member(name, make):
        def build():
            net = Net()
            make(net.blocks, name)
            return net

        return built(build)

    def own_scheme():
        net = Net()
        nn.init.zeros_(net.blocks[3].weight)
        return net

    def zeros():
        return nn.Parameter(torch.zeros(8, 8))

    def table():
        return nn.Embedding.from_pretrained(zeros().data, freeze=False)

    def fails_on_last_rank(net):
        if dist.get_rank() == dist.get_world_size() - 1:
            raise KeyError("no luck")
        revisits(net)

    def half_set(net):
        for parameter in net.parameters():
            parameter[: 4 if parameter is net.blocks[5].bias else None].fill_(1)
        net.table.reset_parameters()

    state = built(where="cpu").state_dict()
    mask = with_member("mask", lambda m, name: m.register_buffer(name, torch.ones(3), persistent=False))
    for module, weights, says in (
        (mask, None, "nothing sets blocks.mask"),
        (mask, state, "nothing sets blocks.mask"),
        (with_member("loose", lambda m, name: setattr(m, name, torch.ones(3))), None, "blocks.loose is a"),
        (built(own_scheme), None, "blocks.3.weight was given values on the meta device"),
        (with_member("3", lambda m, _: setattr(m[3], "weight", zeros())), None, "blocks.3.weight was given"),
        (with_member("table", lambda m, name: m.add_module(name, table())), None, "table.weight was given"),
        (built(), half_set, "nothing sets blocks.5.bias\\."),
        (built(), fails_on_last_rank, "no luck"),
        (built(), {k: v for k, v in state.items() if k != "blocks.2.bias"}, "lacks blocks.2.bias"),
        (built(), "a/folder", "open_weights"),
    ):
        with pytest.raises(UsageError, match=says):
            wrap(module, initial_weights=weights)
        assert all(each.is_meta for each in module.parameters())
    with pytest.raises(UsageError, match=r"blocks.7.bias is \[1\] in initial_weights"):
        wrap(module, initial_weights=state | {"blocks.7.bias": torch.ones(1)})
    assert module.blocks[7].bias.is_meta
    with pytest.raises(UsageError, match="is for a model on the meta device"):
        wrap(built(where=device()), initial_weights=state)

    def differs(net):
        revisits(net)
        net.blocks[4 + dist.get_rank()].weight.mul_(2)

    if dist.get_world_size() > 1:
        with pytest.raises(ReplicaError, match="initialise the model in different ways"):
            wrap(built(), initial_weights=differs)


def everything(folder):
    starts(folder)
    large_tensors()
    refusals()
    copies = built(lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2))
    assert wrap(copies).module.layers[1].linear1.weight.std() > 0.1


@pytest.mark.parametrize(("ranks", "where"), [(1, "cpu"), (3, "cpu"), (2, "sim")])
def test_a_meta_model_gets_an_ordinary_builds_weights_or_is_refused_by_name(ranks, where, tmp_path):
    run_ranks(ranks, everything, tmp_path, device=where)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_transformers_models_are_initialised_and_loaded_with_their_rope_tables(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 32}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, num_attention_heads=2, num_key_value_heads=2, tie_word_embeddings=True, pad_token_id=0
    )

    def build():
        return transformers.AutoModelForCausalLM.from_config(config)

    plain, options = built(build, "cpu"), {"sharding_strategy": FULL, "device_ids": ["cpu"]}
    assert_same(LocalDDP(built(build), **options), plain)
    plain.save_pretrained(tmp_path, max_shard_size="4KB")
    weights = gradslab.open_weights(tmp_path)
    assert_same(LocalDDP(built(build, seed=1), initial_weights=weights, **options), plain)

    if kind == "llama":
        peft = pytest.importorskip("peft")
        lora = built(lambda: peft.get_peft_model(build(), peft.LoraConfig(target_modules=["q_proj"])))
        model, tokens = LocalDDP(lora, initial_weights=weights, **options), torch.arange(8)[None]
        assert torch.equal(model(tokens).logits, plain(tokens).logits)
        assert lora.model.model.layers[0].self_attn.q_proj.lora_A["default"].weight.any()
    next(tmp_path.glob("*.safetensors")).write_bytes(b"cut short")
    with pytest.raises(CheckpointError, match="as safetensors"):
        gradslab.open_weights(tmp_path)
