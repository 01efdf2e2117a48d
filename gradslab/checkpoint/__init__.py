"""Checkpoints by parameter name: atomic, checksummed, free of pickles, and loadable at any rank count."""

from gradslab.checkpoint.folder import CheckpointWarning, check_save_directory
from gradslab.checkpoint.load import LoadedCheckpoint, load_checkpoint
from gradslab.checkpoint.lock import SaveLock, lock_save_directory
from gradslab.checkpoint.save import SaveHandle, save_checkpoint
from gradslab.checkpoint.weights import open_weights

__all__ = [
    "CheckpointWarning",
    "LoadedCheckpoint",
    "SaveHandle",
    "SaveLock",
    "check_save_directory",
    "load_checkpoint",
    "lock_save_directory",
    "open_weights",
    "save_checkpoint",
]
