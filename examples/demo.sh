#!/usr/bin/env bash
# Trains a small byte-level model on two ranks for about a minute, and prints what it writes.
# The text is the language reference that ships with CPython, so nothing is downloaded.
#   examples/demo.sh [further trainer flags]
set -euo pipefail

exec "${PYTHON:-python}" -m gradslab pretrain --nproc-per-node 2 --device cpu \
    --num-layers 3 --hidden-size 128 --num-attention-heads 4 --seq-length 64 \
    --position-embedding-type rope --disable-bias-linear --hidden-dropout 0 --attention-dropout 0 \
    --make-vocab-size-divisible-by 16 --split 95,5,0 \
    --micro-batch-size 8 --global-batch-size 16 --train-iters 1000 \
    --lr 3e-3 --min-lr 1e-4 --lr-decay-style cosine --lr-warmup-iters 50 --adam-beta2 0.99 \
    --log-interval 200 --eval-interval 600 --eval-iters 20 \
    --sample-tokens 400 --sample-prompt "The " "$@"
