"""`gradslab preprocess`, where Megatron's scripts look for it."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout works without installing
    from gradslab.cli import main

    sys.exit(main(["preprocess", *sys.argv[1:]]))
