"""Checkpoints by parameter name: atomic, checksummed, free of pickles, and loadable at any rank count."""

from gradslab.checkpoint.folder import check_save_directory
from gradslab.checkpoint.load import CheckpointWarning, LoadedCheckpoint, load_checkpoint
from gradslab.checkpoint.save import SaveHandle, save_checkpoint

__all__ = [
    "CheckpointWarning",
    "LoadedCheckpoint",
    "SaveHandle",
    "check_save_directory",
    "load_checkpoint",
    "save_checkpoint",
]
