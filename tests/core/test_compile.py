"""Both overlaps survive torch.compile, however it is applied."""

import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from gradslab import DistributedOptimizer, attach
from gradslab.ddp.pending import PendingParameter
from tests.core.support import (
    Stack,
    assert_same_gradients,
    assert_same_weights,
    batch,
    loss_of,
    rank,
    set_mean_gradients,
    wrap,
)
from tests.ranks import run_ranks

WIDTH = 512
"""A layer takes 1 MiB, the least after which Dynamo ends a graph."""


def backward(model, rank, step):
    loss_of(model(batch(rank, step, (2, WIDTH)))).backward()


def check_overlap(way):
    graphs, in_flight, pending = [], [], []

    def for_backward(graph, inputs):
        def run(*arguments):
            in_flight.append(len(reducer._reducer.queue.works))
            return graph(*arguments)

        return make_boxed_func(run)

    def for_forward(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    compiler = aot_autograd(fw_compiler=for_forward, bw_compiler=for_backward)

    def compiled(target):
        return torch.compile(target, backend=compiler, fullgraph=True)

    module, expected = Stack(width=WIDTH), Stack(width=WIDTH)
    parameters, options = list(module.parameters()), {"bucket_cap_mb": 1.01, "collective": "ring"}
    if way == "blocks":
        module.layers = nn.ModuleList(compiled(nn.Sequential(layer)) for layer in module.layers)
        module.forward = lambda x: [x := layer(x).tanh() for layer in module.layers][-1]
    if way == "blocks in place":
        for layer in module.layers:
            layer.compile(backend=compiler)
    if way == "forwards":
        for layer in module.layers:
            layer.forward = compiled(layer.forward)
    if way == "attached":
        reducer = attach(model := compiled(module), **options)
    else:
        model = wrap(compiled(module) if way == "inside" else module, **options)
        reducer = model.reducer
    optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=0.1, overlap_param_gather=True)
    model = compiled(model) if way == "outside" else model
    call = compiled(lambda x: model(x)) if way == "function" else model
    average = compiled(lambda: sum(parameter.mean() for parameter in parameters))
    unrelated = compiled(lambda x: x + 1)
    for step in range(6):
        optimizer.zero_grad()
        backward(call, rank(), step)
        optimizer.step()
        pending.append(type(parameters[-1]) is PendingParameter)
        if way == "unrelated":
            unrelated(torch.ones(2))
        if way == "reader":
            torch.testing.assert_close(average(), sum(parameter.mean() for parameter in parameters))
        if step == 3:
            compilations = len(graphs)
        expected.zero_grad()
        set_mean_gradients(expected, lambda each, rank, step=step: backward(each, rank, step))
        torch.optim.SGD(expected.parameters(), lr=0.1).step()
    assert_same_weights(model, expected)
    assert len(graphs) == compilations
    return any(in_flight), pending[-1]


def check_ways(ways):
    return {way: check_overlap(way) for way in ways}


def test_overlap_of_gradients_and_of_weights():
    expected = dict.fromkeys(("blocks", "blocks in place", "forwards", "inside", "attached"), (True, True))
    # No hook says beforehand that these graphs need all the weights, and none runs around the second.
    expected |= {"outside": (True, False), "function": (False, False)}
    expected |= {"unrelated": (False, True), "reader": (False, False)}  # the model is not compiled
    assert run_ranks(2, check_ways, list(expected), deadline=200) == [expected] * 2


class Awkward(Stack):
    """Dynamo's splitter fails on both."""

    def forward(self, x, edits_a_view):
        shape, first = x.shape, self.layers[0](x)
        view = first[:, :9]
        x = super().forward(first.clone(), [1, 2, 3]).view(shape)
        if edits_a_view:
            view.mul_(2)
        return x + first


def check_graphs_that_cannot_be_cut():
    model = torch.compile(wrap(Awkward(width=WIDTH), bucket_cap_mb=1), backend="aot_eager")
    for rows, edits in ((4, True), (4, False), (3, False)):

        def local(model, rank, rows=rows, edits=edits):
            loss_of(model(batch(rank, 0, (rows, WIDTH)), edits)).backward()

        model.zero_grad()
        local(model, rank())
        assert_same_gradients(model, set_mean_gradients(Awkward(width=WIDTH), local))


def test_dynamic_shapes_and_edited_views():
    run_ranks(2, check_graphs_that_cannot_be_cut)
