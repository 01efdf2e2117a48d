"""How long a save holds up training, against one copy of the rank's state.

python -m benchmarks.checkpoint_stall
"""

import argparse
import statistics
import tempfile
import time

import torch
from torch import nn

import gradslab
from gradslab.checkpoint import SaveHandle, load_checkpoint, save_checkpoint
from gradslab.shards import Shard
from tests.ranks import run_ranks

REPEATS = 7


def build(sharded):
    """The 27.4M parameters of the benchmarks' GPT, in the same shapes."""
    blocks = [nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True) for _ in range(6)]
    module = nn.Sequential(nn.Embedding(8192, 512), *blocks, nn.Linear(512, 8192, bias=False))
    if not sharded:
        return gradslab.torchDDP(module), torch.optim.AdamW(module.parameters(), fused=True)
    model = gradslab.LocalDDP(module)
    return model, gradslab.DistributedOptimizer(model, torch.optim.AdamW)


def tensors_held(model, optimizer):
    tensors = [parameter.detach() for parameter in model.parameters()]
    if not hasattr(optimizer, "named_state"):
        return tensors + [value for state in optimizer.state.values() for value in state.values()]
    states = optimizer.named_state().parameters.values()
    return tensors + [value.data for state in states for value in state.values() if isinstance(value, Shard)]


def measure(directory, sharded):
    world = gradslab.init("cpu")
    model, optimizer = build(sharded)

    def step():
        model(torch.randint(8192, (1, 16))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def milliseconds(action):
        step()
        world.barrier()
        start = time.perf_counter()
        result = action()
        elapsed = 1000 * (time.perf_counter() - start)
        if isinstance(result, SaveHandle):
            result.wait()
        return max(world.all_gather_json(elapsed))

    def save(asynchronous):
        return save_checkpoint(directory, model, optimizer, iteration=1, asynchronous=asynchronous)

    step()
    state = tensors_held(model, optimizer)
    copies = [tensor.clone() for tensor in state]
    actions = {
        "clone of the state": lambda: [tensor.clone() for tensor in state],
        "copy into touched memory": lambda: [to.copy_(of) for to, of in zip(copies, state, strict=True)],
        "asynchronous save": lambda: save(True),
        "blocking save": lambda: save(False),
        "load": lambda: load_checkpoint(directory, model, optimizer),
    }
    first = milliseconds(actions["asynchronous save"])
    rounds = [{name: milliseconds(action) for name, action in actions.items()} for _ in range(REPEATS)]
    world.close()
    medians = {name: statistics.median(each[name] for each in rounds) for name in actions}
    return sum(tensor.nbytes for tensor in state), {**medians, "first asynchronous save": first}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="where to save; a temporary folder by default")
    options = parser.parse_args()
    for size, sharded in ((2, True), (2, False), (1, True)):
        with tempfile.TemporaryDirectory(dir=options.folder) as directory:
            held, times = run_ranks(size, measure, directory, sharded, start_group=False)[0]
        print(f"ranks: {size}, {'DistributedOptimizer' if sharded else 'torchDDP'}, {held / 1e6:.0f} MB each")
        for name, elapsed in times.items():
            print(f"  {name:<26}{elapsed:8.1f} ms {elapsed / times['copy into touched memory']:6.2f} copies")


if __name__ == "__main__":
    main()
