"""A run's settings, resolved and frozen. `resolve` makes them from the flags."""

from dataclasses import dataclass, replace
from typing import Literal

from gradslab.data import DataConfig, TokenizerConfig
from gradslab.diloco import settings as diloco_settings
from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.config.dialects import Dialect
from gradslab.trainer.config.schedule import BatchSizes, Schedule


@dataclass(frozen=True)
class ComputeConfig:
    """How the model is run. Apart from rounding, none of this changes the result."""

    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    recompute_granularity: str | None = None
    recompute_method: str = "uniform"
    recompute_num_layers: int = 1
    compile: bool = False
    tf32: bool = False


@dataclass(frozen=True)
class BatchConfig:
    micro_batch_size: int
    global_batch_size: int
    """What lengths in iterations are counted at. A step schedule leaves it at micro-batch x replicas."""
    sizes: BatchSizes
    ranks: int
    train_iters: int
    train_samples: int
    train_tokens: int | None
    skip_train: bool
    eval_interval: int
    eval_iters: int
    eval_global_batch_size: int | None
    eval_micro_batch_size: int
    start_eval_at_iter: int
    full_validation: bool
    dataloader_type: Literal["single", "cyclic"]
    data_sharding: bool
    eod_mask_loss: bool
    reset_position_ids: bool
    reset_attention_mask: bool
    calculate_per_token_loss: bool

    @property
    def eval_samples(self) -> int:
        """Of one evaluation, once the batch has its final size."""
        return self.eval_iters * (self.eval_global_batch_size or self.sizes.final)

    def micro_batches(self, global_batch_size: int) -> int:
        return global_batch_size // (self.micro_batch_size * self.ranks)


@dataclass(frozen=True)
class OptimizerConfig:
    optimizer: str
    adam_beta1: float
    adam_beta2: float
    adam_eps: float
    sgd_momentum: float
    muon_momentum: float
    muon_nesterov: bool
    muon_split_qkv: bool
    muon_scale_mode: str
    muon_extra_scale_factor: float
    muon_num_ns_steps: int
    muon_coefficient_type: str
    muon_fp32_matmul_prec: str
    clip_grad: float
    decoupled_lr: float | None
    decoupled_min_lr: float | None
    loss_scale: float | None
    initial_loss_scale: float
    min_loss_scale: float
    loss_scale_window: int
    hysteresis: int
    reuse_fp32_param: bool
    check_for_nan: bool


@dataclass(frozen=True)
class ParallelConfig:
    ddp_impl: str
    collective: str
    compression: str | None
    bucket_cap_mb: float | None
    contiguous: bool
    fp32_gradients: bool
    sharding_strategy: str
    instances: int
    """Groups of consecutive ranks. Each group holds all the shards."""
    init_model_with_meta_device: bool
    overlap_grad_reduce: bool
    overlap_param_gather: bool
    share_weights: bool | None
    fuse_gradients: bool
    data_parallel_random_init: bool
    replica_check_interval: int

    @property
    def shard(self) -> bool:
        """The optimizer, at the least."""
        return self.sharding_strategy != "no_shard"

    @property
    def shards_gradients(self) -> bool:
        return self.sharding_strategy in ("optim_grads", "optim_grads_params")

    @property
    def shards_weights(self) -> bool:
        return self.sharding_strategy == "optim_grads_params"

    @property
    def starts_on_meta(self) -> bool:
        return self.shards_weights or (self.init_model_with_meta_device and self.ddp_impl == "local")


@dataclass(frozen=True)
class DiLoCoConfig:
    """With it, `ParallelConfig` describes the inside of a replica."""

    schedule: diloco_settings.Schedule
    rule: diloco_settings.OuterRule
    replica_size: int
    compression: str | None


@dataclass(frozen=True)
class CheckpointConfig:
    save: str | None
    save_interval: int | None
    keep_last: int | None
    save_retain_interval: int | None
    async_save: bool
    save_optim: bool
    save_rng: bool
    load: str | None
    pretrained_checkpoint: str | None
    ckpt_step: int | None
    finetune: bool
    load_optim: bool
    load_rng: bool
    override_schedule: bool
    use_checkpoint_schedule: bool
    exit_on_missing_checkpoint: bool
    exit_interval: int | None
    exit_duration_in_mins: float | None
    exit_signal_handler: bool


@dataclass(frozen=True)
class LogConfig:
    log_interval: int
    log_throughput: bool
    peak_tflops: float | None
    log_params_norm: bool
    log_num_zeros_in_grad: bool
    run_dir: str | None
    tensorboard_dir: str | None
    tensorboard_log_interval: int
    log_timers_to_tensorboard: bool
    log_batch_size_to_tensorboard: bool
    log_world_size_to_tensorboard: bool
    log_validation_ppl_to_tensorboard: bool
    log_memory_to_tensorboard: bool
    log_loss_scale_to_tensorboard: bool
    wandb_project: str | None
    wandb_exp_name: str | None
    wandb_entity: str | None
    wandb_save_dir: str | None
    profile: bool
    profile_step_start: int
    profile_step_end: int
    profile_ranks: tuple[int, ...]
    profile_with_stack: bool
    profile_with_memory: bool
    sample_tokens: int
    sample_prompt: str


@dataclass(frozen=True)
class TrainConfig:
    dialect: Dialect
    model: ModelConfig
    init_from_hf: str | None
    compute: ComputeConfig
    tokenizer: TokenizerConfig
    data: DataConfig
    batch: BatchConfig
    schedule: Schedule
    optimizer: OptimizerConfig
    parallel: ParallelConfig
    checkpoint: CheckpointConfig
    log: LogConfig
    diloco: DiLoCoConfig | None = None

    @property
    def replica_ranks(self) -> int:
        """How many ranks average their gradients."""
        return self.diloco.replica_size if self.diloco else self.batch.ranks

    @property
    def one_replica(self) -> "TrainConfig":
        return replace(self, batch=replace(self.batch, ranks=self.replica_ranks), diloco=None)

    @property
    def decays_gains(self) -> bool:
        """AscendSpeed exempts LayerNorm modules only."""
        return self.dialect.ascendspeed and self.model.normalization == "RMSNorm"

    @property
    def shard_group_size(self) -> int:
        return self.replica_ranks // self.parallel.instances if self.parallel.shard else 1
