"""The exceptions that gradslab raises on purpose. Each message names a cause and a remedy."""


class GradslabError(RuntimeError):
    """Base class. The commands print these as one message, without a traceback."""


class UsageError(GradslabError, ValueError):
    """A wrong argument, flag or input file."""


class ReplicaError(GradslabError):
    """The ranks' models, gradients or loops do not agree. Raised on every rank."""


class CommunicationError(GradslabError):
    """A peer died, froze or cannot be reached. The process group is unusable afterwards."""


class CheckpointError(GradslabError):
    """A checkpoint cannot be written, or none can be read."""
