"""Writes docs/flags.md: `python -m gradslab.gpt.flags.manual > docs/flags.md`."""

from itertools import groupby

from gradslab.gpt.flags import foreign
from gradslab.gpt.flags.declare import Flag
from gradslab.gpt.flags.parser import SECTIONS, shown_default, shown_value

_INTRODUCTION = """\
# The trainer's flags

Generated from `gradslab/gpt/flags/` by `python -m gradslab.gpt.flags.manual > docs/flags.md`.
The defaults are those of `pretrain_gpt.py` in the default dialect; [megatron.md](megatron.md) has the others.
Where a flag has no fixed default, its meaning ends with what applies without it. Of a repeated flag, or of a
switch and its opposite, the last one counts."""


def _names(flag: Flag) -> str:
    return ", ".join(f"`{name}`" for name in flag.names)


def _table(title: str, columns: list[str], rows: list[list[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    cells = ("| " + " | ".join(cell.replace("|", ", ") for cell in line) + " |" for line in lines)
    return f"## {title}\n\n" + "\n".join(cells)


def _accepted_when(flag: Flag) -> str:
    if flag.beside:
        return f"any value, while `--{flag.beside.replace('_', '-')}` is absent or accepted"
    return ", ".join(f"`{value}`" for value in flag.neutral)


def render() -> str:
    parts = [_INTRODUCTION]
    for title, section in SECTIONS.items():
        rows = [[_names(flag), shown_value(flag), shown_default(flag), flag.help] for flag in section]
        parts.append(_table(title, ["Flag", "Value", "Default", "Meaning"], rows))
    by_reason = groupby(foreign.HINTS, lambda flag: flag.help)
    rows = [[", ".join(map(_names, flags)), reason] for reason, flags in by_reason]
    parts.append(_table("Accepted with a notice", ["Flags", "Why nothing changes"], rows))
    rows = [[_names(flag), _accepted_when(flag), flag.help] for flag in foreign.REFUSED]
    parts.append(_table("Refused", ["Flag", "Accepted at", "The edit to make"], rows))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(render(), end="")
