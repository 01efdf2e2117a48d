"""The `gradslab report` command."""

from pathlib import Path

from gradslab.arguments import Parser, path
from gradslab.errors import UsageError
from gradslab.optional import require
from gradslab.report.runs import read_run


def main(argv: list[str]) -> int:
    parser = Parser("gradslab report", description="Make one HTML page about one run or several.")
    parser.add_argument(
        "runs", nargs="+", type=path, metavar="RUN_DIR", help="a folder that holds metrics.jsonl"
    )
    parser.add_argument(
        "--out", "-o", type=path, metavar="FILE", help="default: report.html in the first folder"
    )
    arguments = parser.parse_args(argv)
    runs = [read_run(Path(name)) for name in arguments.runs]
    out = Path(arguments.out or runs[0].folder / "report.html")
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out is {out}. Give a file name that ends in .html.")
    require("matplotlib", "The report")
    from gradslab.report.page import render

    try:
        out.write_text(render(runs), encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}. Name another file with --out.") from None
    print(out)
    return 0
