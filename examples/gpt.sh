#!/usr/bin/env bash
# From raw text to a GPT, the way a Megatron script does it: preprocess, then torchrun pretrain_gpt.py.
#   examples/gpt.sh OUTPUT_FOLDER [TEXT_OR_JSONL_FILE] [further trainer flags]
# Without a file it uses the language reference that ships with CPython. Run it again, and it resumes.
set -euo pipefail
source "$(dirname "$0")/prepare.sh"

"$python" -m torch.distributed.run --standalone --nproc-per-node "${RANKS:-2}" "$root/pretrain_gpt.py" \
    --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --DDP-impl local \
    --num-layers 4 --hidden-size 128 --num-attention-heads 4 \
    --seq-length 64 --max-position-embeddings 64 \
    --micro-batch-size 4 --global-batch-size 24 --train-iters 200 \
    --lr 2e-3 --min-lr 2e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05 \
    --weight-decay 0.1 --clip-grad 1.0 \
    --data-path "$out/corpus_text_document" --split 949,50,1 \
    --log-interval 25 --eval-interval 100 --eval-iters 5 \
    --save "$out/gpt" --load "$out/gpt" --save-interval 100 "$@"
