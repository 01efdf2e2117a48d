"""Turns a command line into settings, and reports everything that is wrong with it at once."""

import argparse
import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from gradslab.errors import UsageError
from gradslab.trainer.config.dialects import DIALECTS, presets
from gradslab.trainer.config.flags import data, foreign, model, running, training
from gradslab.trainer.config.flags.declare import Flag, OneOf, count, path

Sections = Mapping[str, Sequence[Flag]]

SECTIONS: Sections = {
    "Launch": running.LAUNCH,
    "Dialect": running.DIALECT,
    "Model": model.MODEL,
    "Tokenizer": data.TOKENIZER,
    "Data": data.DATA,
    "Batches and evaluation": training.BATCHES,
    "Optimizer and schedule": training.OPTIMIZER,
    "Precision and memory": training.PRECISION,
    "Data parallelism": training.PARALLELISM,
    "Checkpoints and exits": running.CHECKPOINTS,
    "Logging": running.LOGGING,
}
CORE = [flag for section in SECTIONS.values() for flag in section]
TRAINER_FLAGS = [*CORE, *foreign.HINTS, *foreign.REFUSED]


@dataclass(frozen=True)
class Flags:
    """A parsed command line. Each setting is an attribute: the value given, else the default."""

    given: Mapping[str, Any]
    defaults: Mapping[str, Any]
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The flag that gave each setting, as it was typed."""

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self.defaults:
            raise AttributeError(key)
        return self.given.get(key, self.defaults[key])

    def with_defaults(self, **defaults: Any) -> "Flags":
        return replace(self, defaults={**self.defaults, **defaults})

    def without(self, *keys: str) -> "Flags":
        return replace(self, given={key: value for key, value in self.given.items() if key not in keys})


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.removeprefix('argument ')}. `{self.prog} --help` lists the flags.")


class _Record(argparse.Action):
    """`const` is the Flag. Values are parsed here, since argparse would stop at the first bad one."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        flag = self.const
        try:
            if flag.parse is None:
                value = flag.sets
            else:
                value = flag.parse(values) if flag.nargs is None else list(map(flag.parse, values))
        except argparse.ArgumentTypeError as error:
            namespace.problems.append(f"{option_string}: {error}.")
        else:
            namespace.given[flag.key], namespace.spellings[flag.key] = value, option_string


def shown_value(flag: Flag) -> str:
    """What follows the flag, for `--help` and the docs."""
    if isinstance(flag.parse, OneOf):
        return "|".join(flag.parse.words)
    return (
        "" if flag.parse is None else "PATH" if flag.parse is path else "TEXT" if flag.parse is str else "N"
    )


def shown_default(flag: Flag) -> str:
    if flag.parse is None:
        return "on" if flag.default is flag.sets else ""
    return "" if flag.default in (None, (), "") else str(flag.default)


def _add(group: Any, flag: Flag, shown: bool) -> None:
    default = f" (default: {shown_default(flag)})" if shown_default(flag) else ""
    group.add_argument(
        *flag.names,
        dest=flag.key,
        action=_Record,
        nargs=0 if flag.parse is None else flag.nargs,
        const=flag,
        metavar=shown_value(flag) or None,
        help=(flag.help + default).replace("%", "%%") if shown else argparse.SUPPRESS,
    )


def _unknown(leftovers: list[str], known: Sequence[Flag]) -> list[str]:
    names = {name.lower(): name for flag in known for name in flag.names}
    problems, after_flag = [], False
    for word in leftovers:
        if word.startswith("--"):
            name, after_flag = word.partition("=")[0], True
            problems.append(f"{name} {_explain_unknown(name.lower().replace('_', '-'), names)}")
        elif not after_flag:
            flag = "--data-path" if "--data-path" in names else "--load"
            remedy = f"Put {flag} before it" if os.path.exists(word) else "Remove it"
            problems.append(f"{word!r} belongs to no flag. {remedy}, or quote a value that has spaces.")
    return problems


def _explain_unknown(name: str, known: Mapping[str, str]) -> str:
    if name in foreign.OF_OTHER_PROGRAMS and "--data-path" in known:
        return foreign.OF_OTHER_PROGRAMS[name]
    nearest = difflib.get_close_matches(name, known, n=1)
    return "is not a flag. " + (f"Did you mean {known[nearest[0]]}?" if nearest else "--help lists them.")


def parse_command(
    argv: Sequence[str], command: str, summary: str, sections: Sections, unlisted: Sequence[Flag] = ()
) -> Flags:
    """Parses any of the commands. `unlisted` flags are accepted but left out of `--help`."""
    parser = _Parser(f"gradslab {command}", "%(prog)s [flags]", summary, allow_abbrev=False)
    listed = [flag for section in sections.values() for flag in section]
    known = [*listed, *(flag for flag in unlisted if flag not in listed)]
    for title, section in sections.items():
        group = parser.add_argument_group(title)
        for flag in section:
            _add(group, flag, shown=True)
    for flag in known[len(listed) :]:
        _add(parser, flag, shown=False)
    found, leftovers = parser.parse_known_args(argv, argparse.Namespace(given={}, spellings={}, problems=[]))
    flags = Flags(found.given, {flag.key: flag.default for flag in known}, found.spellings)
    problems = (
        found.problems + _unknown(leftovers, known) + (_refusals(flags) if command == "pretrain" else [])
    )
    if len(problems) > 1:
        raise UsageError(f"{len(problems)} flags need an edit:\n" + "\n".join(f"  {p}" for p in problems))
    if problems:
        raise UsageError(problems[0])
    if "dialect" in flags.defaults:
        return flags.with_defaults(**presets(DIALECTS[flags.dialect], flags.family))
    return flags


def parse(argv: Sequence[str]) -> Flags:
    """The trainer's command line."""
    summary = (
        "Trains a GPT or Llama model with data parallelism. Megatron's and AscendSpeed's other flags are"
        " accepted with a notice, or refused with the edit to make; docs/flags.md lists them."
    )
    return parse_command(argv, "pretrain", summary, SECTIONS, TRAINER_FLAGS)


def _asks_for_something(flag: Flag, flags: Flags) -> bool:
    if flag.key not in flags.given or (flags.data_parallel_only and flag in foreign.MODEL_PARALLEL):
        return False
    if flag.beside:
        return any(_asks_for_something(main, flags) for main in foreign.REFUSED if main.key == flag.beside)
    return " ".join(flags.given[flag.key]) not in flag.neutral


def _refusals(flags: Flags) -> list[str]:
    return [
        f"{' '.join([flags.spellings[flag.key], *flags.given[flag.key]])} is not supported. {flag.help}"
        for flag in foreign.REFUSED
        if _asks_for_something(flag, flags)
    ]


def model_parallel_sizes(flags: Flags) -> list[int]:
    """The tensor, pipeline and context sizes that the script was written for."""
    sizes = []
    for flag in foreign.MODEL_PARALLEL_SIZES:
        try:
            sizes.append(count(" ".join(flags.given.get(flag.key, ["1"]))))
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"{flag.name}: {error}.") from None
    return sizes


def hint_notice(flags: Flags) -> str | None:
    """One notice for all the flags that were accepted and change nothing."""
    hints = [flag for flag in foreign.HINTS if flag.key in flags.given]
    names = [flag.name for flag in hints] + (["--data-impl"] if "data_impl" in flags.given else [])
    if not names:
        return None
    notice = f"These flags only tune Megatron's own code, and have no effect here: {' '.join(names)}."
    if any("ckpt" in name for name in names):
        notice += " Checkpoints are in gradslab's own format, on torch.distributed.checkpoint."
    return notice
