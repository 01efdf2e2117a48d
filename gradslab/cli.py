"""The `gradslab` command. A subcommand's module is imported only when it runs."""

import os
import sys
from collections.abc import Callable
from importlib import import_module

from gradslab import __version__
from gradslab.arguments import near_miss
from gradslab.errors import GradslabError, UsageError

COMMANDS = {
    "pretrain": ("gradslab.trainer.launch", "train a language model, under Megatron's flags"),
    "preprocess": ("gradslab.data.preprocess", "turn text or tables into Megatron's .bin and .idx files"),
    "samples": ("gradslab.trainer.samples", "print the samples that a run would see"),
    "generate": ("gradslab.trainer.generate", "sample text from a checkpoint"),
    "export": ("gradslab.trainer.conversion.export", "write a checkpoint as a Hugging Face model"),
    "report": ("gradslab.report.cli", "draw one or more runs as an HTML page"),
    "bench": ("gradslab.bench.cli", "time gradslab beside its peers"),
    "selftest": ("gradslab.selftest.cli", "check gradslab on this machine's devices"),
}


def _usage() -> str:
    rows = "\n".join(f"  {name:<12}{summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: gradslab [--help] [--version] COMMAND [flags]\n\n"
        f"Data-parallel training for PyTorch.\n\ncommands:\n{rows}\n\n"
        "`gradslab COMMAND --help` lists a command's flags."
    )


def _dispatch(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("--help", "-h", "--version"):
        print(f"gradslab {__version__}" if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        nearest = near_miss(name, COMMANDS)
        advice = f"Did you mean {nearest}?" if nearest else f"The commands are {', '.join(COMMANDS)}."
        raise UsageError(f"There is no command {name!r}. {advice}")
    return import_module(COMMANDS[name][0]).main(argv[1:])


def run(command: Callable[[list[str]], int], argv: list[str] | None = None) -> int:
    """Runs a command, and turns a user's mistake into one message and an exit status."""
    try:
        status = command(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except GradslabError as error:
        print(f"gradslab: error: {error}", file=sys.stderr, flush=True)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except MemoryError as error:
        print(f"gradslab: error: Memory ran out. {error}".strip(), file=sys.stderr, flush=True)
        return 1
    except OSError as error:
        if error.filename is None:
            raise
        print(f"gradslab: error: Cannot use {error.filename}: {error.strerror}.", file=sys.stderr, flush=True)
        return 1
    return status


def main(argv: list[str] | None = None) -> int:
    return run(_dispatch, argv)
