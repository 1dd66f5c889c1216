"""Load a trained model, and generate, chat and score with it. See docs/using.md."""

from pipeline.api import Model, load
from pipeline.errors import UserError
from pipeline.generation.conversation import Conversation

__all__ = ["Conversation", "Model", "UserError", "load"]
