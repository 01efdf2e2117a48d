"""Trains a Llama. Stands where AscendSpeed's launch scripts look for it; see docs/trainer.md."""

import sys

from gradslab.cli import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", "--family", "llama", *sys.argv[1:]]))
