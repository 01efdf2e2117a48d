"""Turns a command line into settings, and reports everything that is wrong with it at once."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from gradslab.arguments import Parser, count, folder, path, stream
from gradslab.errors import UsageError
from gradslab.trainer.config.dialects import DIALECTS, presets
from gradslab.trainer.config.flags import data, foreign, hints, model, model_foreign, running, training
from gradslab.trainer.config.flags.declare import Flag, OneOf
from gradslab.trainer.config.flags.forks import settle_load
from gradslab.trainer.config.flags.settings import Flags
from gradslab.trainer.config.flags.unknown import explain_unknown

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
HINTS = [*hints.HINTS, *model_foreign.HINTS]
REFUSED = [*foreign.REFUSED, *model_foreign.REFUSED]
TRAINER_FLAGS = [*CORE, *HINTS, *REFUSED]
_REFUSED_BY_COMMAND = {"pretrain": REFUSED, "samples": foreign.DATA}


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
    if flag.parse in (path, stream, data.blend_item):
        return "PATH"
    shown: dict[object, str] = {None: "", folder: "FOLDER", str: "TEXT"}
    return shown.get(flag.parse, "N")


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


def parse_command(
    argv: Sequence[str], command: str, summary: str, sections: Sections, unlisted: Sequence[Flag] = ()
) -> Flags:
    """Parses any of the commands. `unlisted` flags are accepted but left out of `--help`."""
    parser = Parser(f"gradslab {command}", "%(prog)s [flags]", summary, allow_abbrev=False)
    listed = [flag for section in sections.values() for flag in section]
    names = {name for flag in listed for name in flag.names}
    hidden = [flag for flag in unlisted if flag.name not in names]
    known = [*listed, *hidden]
    for title, section in sections.items():
        group = parser.add_argument_group(title)
        for flag in section:
            _add(group, flag, shown=True)
    typed = {word.partition("=")[0] for word in argv}
    for flag in hidden:
        if typed.intersection(flag.names):  # adding all of them would slow every start
            _add(parser, flag, shown=False)
    found, leftovers = parser.parse_known_args(argv, argparse.Namespace(given={}, spellings={}, problems=[]))
    flags = Flags(found.given, {flag.key: flag.default for flag in known}, found.spellings)
    problems = found.problems + explain_unknown(leftovers, (name for flag in known for name in flag.names))
    problems += _refusals(flags, _REFUSED_BY_COMMAND.get(command, []))
    if len(problems) > 1:
        raise UsageError(f"{len(problems)} flags need an edit:\n" + "\n".join(f"  {p}" for p in problems))
    if problems:
        raise UsageError(problems[0])
    if "dialect" in flags.defaults:
        return settle_load(flags.with_defaults(**presets(DIALECTS[flags.dialect], flags.family)))
    return flags


def parse(argv: Sequence[str]) -> Flags:
    """The trainer's command line."""
    summary = (
        "Trains a language model with data parallelism. Megatron's and MindSpeed's other flags are"
        " accepted with a notice, or refused with the edit to make; docs/flags.md lists them."
    )
    return parse_command(argv, "pretrain", summary, SECTIONS, TRAINER_FLAGS)


def _asks_for_something(flag: Flag, flags: Flags) -> bool:
    if flag.key not in flags.given or (flags.data_parallel_only and flag in foreign.MODEL_PARALLEL):
        return False
    if flag.beside:
        return any(_asks_for_something(main, flags) for main in REFUSED if main.key == flag.beside)
    return " ".join(flags.given[flag.key]) not in flag.neutral


def _refusals(flags: Flags, refused: Sequence[Flag]) -> list[str]:
    return [
        f"{' '.join([flags.spellings[flag.key], *flags.given[flag.key]])} is not supported. {flag.help}"
        for flag in refused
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
