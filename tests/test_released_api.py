"""What version 0.1.0 released keeps working. Never regenerate the files under stored/."""

import argparse
import inspect
import json
from contextlib import suppress
from functools import reduce
from importlib import import_module
from inspect import Parameter
from pathlib import Path

import pytest
import torch
from torch import nn

import gradslab
from gradslab import cli

STORED = Path(__file__).parent / "stored"
RELEASED = json.loads((STORED / "api_0.1.0.json").read_text())
"""`names` has each one's arguments as a `def` lists them, `flags` each command's, `modules` their names."""
INTEGRATIONS = ("accelerate", "lightning", "transformers")


def kinds(arguments):
    found, kind = {}, Parameter.POSITIONAL_OR_KEYWORD
    for word in arguments.split():
        if word.startswith("**"):
            found[word] = Parameter.VAR_KEYWORD
        elif word.startswith("*"):
            found |= {} if word == "*" else {word: Parameter.VAR_POSITIONAL}
            kind = Parameter.KEYWORD_ONLY
        else:
            found[word] = kind
    return found


def breaks(function, arguments):
    """Why a call that was written for `arguments` could fail now. New arguments need defaults."""
    stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
    then = kinds(arguments)
    now = {
        stars.get(each.kind, "") + each.name: each for each in inspect.signature(function).parameters.values()
    }
    for position, (name, kind) in enumerate(then.items()):
        if name not in now or now[name].kind != kind:
            yield f"{name} is gone, or of another kind"
        elif kind <= Parameter.VAR_POSITIONAL and list(now).index(name) != position:
            yield f"{name} has moved"
    for name, each in now.items():
        if name not in then and each.default is Parameter.empty and each.kind not in stars:
            yield f"{name} is new and required"


def problems(root, names):
    for name, arguments in names.items():
        try:
            found = reduce(getattr, name.split("."), root)
        except AttributeError:
            yield f"{name} is gone"
        else:
            yield from (f"{name}: {why}" for why in (breaks(found, arguments) if arguments else ()))


def test_the_check_notices_each_kind_of_break():
    assert not list(breaks(lambda a, b, new=1, *, c, **rest: None, "a b * c **rest"))
    for changed in (lambda b, a, *, c: 0, lambda a, *, b, c: 0, lambda a, b: 0, lambda a, b, *, c, d: 0):
        assert list(breaks(changed, "a b * c"))
    assert list(problems(gradslab, {"World.nothing": ""})) == ["World.nothing is gone"]


def test_the_librarys_names_and_arguments():
    names = {name: each for name, each in RELEASED["names"].items() if not name.startswith(INTEGRATIONS)}
    assert list(problems(gradslab, names)) == []


@pytest.mark.parametrize("framework", INTEGRATIONS)
def test_the_integrations_names_and_arguments(framework):
    pytest.importorskip(framework)
    parts = ((name.partition("."), arguments) for name, arguments in RELEASED["names"].items())
    names = {rest: arguments for (first, _, rest), arguments in parts if first == framework}
    assert names and list(problems(import_module(f"gradslab.integrations.{framework}"), names)) == []


@pytest.mark.parametrize("path", RELEASED["modules"])
def test_names_import_from_the_modules_that_held_them(path):
    module = import_module(f"gradslab.{path}")
    for name in RELEASED["modules"][path].split():
        assert getattr(module, name) is getattr(gradslab, name)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_each_commands_flags(command, monkeypatch):
    accepted = set()
    monkeypatch.setattr(
        argparse.ArgumentParser, "print_help", lambda parser: accepted.update(parser._option_string_actions)
    )
    with suppress(SystemExit):
        cli.main([command, "--help"])
    assert set(RELEASED["flags"][command].split()) - accepted == set()


@pytest.mark.parametrize("name", ["attached", "local_ddp"])
def test_a_pickled_module_opens_and_trains(name):
    """The files hold `plain` after one backward: with `attach`, and inside a LocalDDP."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    loaded = torch.load(STORED / "pickle_1" / f"{name}.pt", weights_only=False)
    assert isinstance(loaded, gradslab.LocalDDP) == (name == "local_ddp")
    torch.testing.assert_close(loaded(torch.ones(3)), plain(torch.ones(3)))
    for model in (plain, gradslab.unwrap_model(loaded)):
        model.zero_grad()
        model(torch.ones(2, 3)).square().sum().backward()
    for ours, expected in zip(loaded.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close((ours, ours.grad), (expected, expected.grad))
