"""Upstream's flags about the model that have no work to do here, and those that ask for another model."""

from gradslab.trainer.config.flags.declare import Flag, hint, refuse

_ROUNDING = """
    --qknorm-impl --skip-bias-add --onnx-safe --fp16-lm-cross-entropy --rmsnorm-weight-in-fp32
    --input-layernorm-in-fp32 --output-layer-slice-num --disable-mem-efficient-ln
    --embedding-weights-in-fp32"""
HINTS = [
    hint(name, "Picks a type or a code path in a layer; only the rounding differs.")
    for name in _ROUNDING.split()
]


def _each(edit: str, names: str, *neutral: str) -> list[Flag]:
    return [refuse(name, edit, *neutral) for name in names.split()]


def _lacking(what: str, names: str, *neutral: str) -> list[Flag]:
    return _each(f"Remove it to train a model without {what}.", names, *neutral)


def _tuning(key: str, names: str) -> list[Flag]:
    return [refuse(name, "Remove it.", beside=key) for name in names.split()]


_ONE = ("1", "1.0")
_ACTIVATION = "Remove it for GELU, or use --swiglu or --squared-relu."
_SCALING = "Remove it; rope is scaled by --rope-scaling-type llama3 or --rotary-seq-len-interpolation-factor."

REFUSED = [
    refuse(
        "--spec",
        "Remove it, and describe the model with flags. Only local and MindSpeed-LLM's qwen3_spec, which build"
        " the standard block, are known.",
        "",
        "local",
        "mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec",
    ),
    *_each(_ACTIVATION, "--geglu --quick-geglu --gelu-tanh --xielu --xiprelu --xiprelup"),
    *_lacking("a clamped activation", "--activation-func-clamp-value"),
    *_lacking("a clamped activation", "--swiglu-limit", "0", "0.0"),
    *_lacking("an offset in the gated MLP", "--glu-linear-offset", "0", "0.0"),
    # Positions.
    refuse("--rope-theta", "Use --rotary-base."),
    refuse("--partial-rotary-factor", "Use --rotary-percent.", "0", "0.0", *_ONE),
    refuse("--rope-type", _SCALING, "rope"),
    refuse("--dynamic-factor", _SCALING, *_ONE),
    *_each(
        _SCALING,
        """--long-factor --short-factor --long-mscale --short-mscale --longrope-freqs-type --beta-fast
        --beta-slow --rope-scaling-beta-fast --rope-scaling-beta-slow --rope-scaling-mscale
        --rope-scaling-mscale-all-dim --rope-scaling-original-max-position-embeddings
        --yarn-original-max-position-embeddings --yarn-beta-fast --yarn-beta-slow
        --yarn-correction-range-round-to-int --no-yarn-correction-range-round-to-int
        --rotary-scaling-factor --mscale --mscale-all-dim""",
    ),
    refuse("--no-rope-freq", "Remove it to use rope in every layer."),
    *_lacking("multimodal rope", "--mrope-section"),
    *_lacking("ALiBi", "--square-alibi-mask --fill-neg-inf --alibi-fusion-attn-type"),
    *_lacking("relative positions", "--relative-attention-num-buckets --relative-attention-max-distance"),
    # Attention.
    refuse(
        "--interleave-sliding-window", "For a window of W, use --window-size W-1,0 --window-attn-skip-freq 2."
    ),
    refuse("--next-tockens", "Remove it; attention is causal.", "0"),
    refuse("--qk-l2-norm", "Remove it, or use --qk-layernorm, which has gains."),
    *_lacking("QK clipping", "--qk-clip"),
    *_tuning("qk_clip", "--qk-clip-alpha --qk-clip-threshold"),
    *_lacking("attention sinks", "--softmax-type", "vanilla"),
    *_lacking("gated attention", "--attention-output-gate"),
    *_lacking("its own scale for attention", "--query-pre-attn-scalar"),
    *_lacking("capped logits", "--attn-logit-softcapping --output-logit-softcapping"),
    *_lacking("keys shared between layers", "--share-kvstates"),
    *_lacking("keys shared between layers", "--cla-share-factor", "1"),
    refuse("--no-enable-linear-qkv", "Remove it; queries, keys and values come from one matrix."),
    *_lacking("latent attention", "--multi-latent-attention --multi-head-latent-attention"),
    *_tuning(
        "multi_latent_attention",
        """--q-lora-rank --kv-lora-rank --qk-head-dim --qk-pos-emb-head-dim --v-head-dim --qk-rope-head-dim
        --qk-nope-head-dim --cache-mla-latents""",
    ),
    *_lacking("linear or sparse attention", "--experimental-attention-variant --enable-dsa-indexer"),
    *_lacking("linear attention", "--full-attention-interval", "0"),
    *_tuning(
        "experimental_attention_variant",
        """--linear-attention-freq --linear-conv-kernel-dim --linear-key-head-dim --linear-value-head-dim
        --linear-num-key-heads --linear-num-value-heads --dsa-indexer-n-heads --dsa-indexer-head-dim
        --dsa-indexer-topk --dsa-indexer-loss-coeff --dsa-indexer-use-sparse-loss""",
    ),
    # Norms and the residual stream.
    refuse("--add-rmsnorm-offset", "Use --apply-layernorm-1p."),
    refuse("--fp32-residual-connection", "Remove it; the residual stream has the type of the weights."),
    *_lacking(
        "norms after attention and the MLP",
        "--apply-residual-connection-post-layernorm --post-norm --post-layer-norm",
    ),
    *_each("Remove it to keep the final norm.", "--no-post-layer-norm --no-final-layernorm"),
    *_lacking("scaled embeddings", "--input-embeds-norm --scale-emb"),
    *_lacking("scaled embeddings", "--embedding-multiplier-scale --input-embeddings-multiplier", *_ONE),
    *_lacking("scaled logits", "--output-multiplier-scale --dim-model-base"),
    *_lacking("scaled residual branches", "--scale-depth"),
    *_lacking("a bias in the output layer", "--add-output-layer-bias"),
    *_lacking("hyper-connections", "--enable-mhc-connections --enable-mhc"),
    *_tuning(
        "enable_mhc_connections",
        "--mhc-num-residual-streams --mhc-sinkhorn-iterations --mhc-init-gating-factor",
    ),
    refuse("--no-pad-vocab-size --disable-pad-vocab-size", "Use --padded-vocab-size."),
    # Initialisation.
    *_each(
        "Remove it; --init-method-std sets the spread of every matrix.",
        "--init-method-xavier-uniform --embedding-init-method-std",
    ),
    refuse("--layernorm-init", "Remove it; gains start at 1.", *_ONE),
    refuse("--use-mup", "Remove it, and set --init-method-std and --lr for this width."),
    *_tuning(
        "use_mup",
        """--mup-base-hidden-size --mup-base-head-dim --mup-width-mult --mup-embedding-mult --mup-output-mult
        --mup-attn-scale-power""",
    ),
    # Other kinds of layer.
    *_lacking("multi-token prediction", "--mtp-num-layers", "0"),
    *_tuning("mtp_num_layers", "--mtp-loss-scaling-factor --mtp-use-repeated-layer --mtp-detach-heads"),
    *_lacking("Mamba layers", "--hybrid-layer-pattern --hybrid-override-pattern --is-hybrid-model"),
    *_tuning("is_hybrid_model", "--mamba-state-dim --mamba-head-dim --mamba-num-groups --mamba-num-heads"),
    *_lacking(
        "layers of different shapes",
        "--heterogeneous-layers-config-path --heterogeneous-layers-config-encoded-json",
    ),
    refuse("--decoder-num-layers", "Use --num-layers; the model is a decoder alone."),
]
