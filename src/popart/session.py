"""Where the SDK defines the sessions."""

from abele.frontends.popart.errors import OutOfMemoryException
from abele.frontends.popart.session import InferenceSession, TrainingSession

__all__ = ["InferenceSession", "OutOfMemoryException", "TrainingSession"]
