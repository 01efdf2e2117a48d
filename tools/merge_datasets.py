"""Joins indexed datasets, where Megatron's scripts look for the tool."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout works without installing
    from gradslab.cli import run
    from gradslab.data.merge import main

    sys.exit(run(main))
