#!/usr/bin/env bash
# nanoGPT's CPU recipe: a character model of 0.8M parameters, validated on the whole last tenth of the text.
#   examples/shakespeare.sh TEXT_FILE [further trainer flags]
# The text is input.txt of karpathy/char-rnn's data/tinyshakespeare. RANKS is 2 unless it is set.
set -euo pipefail
text=${1:?usage: examples/shakespeare.sh TEXT_FILE [further trainer flags]}
shift

exec "${PYTHON:-python}" -m gradslab pretrain --nproc-per-node "${RANKS:-2}" \
    --data-path "$text" --split 90,10,0 --make-vocab-size-divisible-by 16 \
    --num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 64 \
    --disable-bias-linear --hidden-dropout 0 --attention-dropout 0 \
    --micro-batch-size $((12 / ${RANKS:-2})) --global-batch-size 12 --train-iters 2000 \
    --lr 1e-3 --min-lr 1e-4 --lr-decay-style cosine --lr-warmup-iters 100 \
    --adam-beta2 0.99 --weight-decay 0.1 --clip-grad 1.0 \
    --log-interval 100 --eval-interval 750 --full-validation "$@"
