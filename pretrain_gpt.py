"""Trains a GPT. Stands where Megatron's launch scripts look for it; see docs/trainer.md."""

import sys

from gradslab.cli import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
