"""The model card of a saved folder."""

from pipeline.config.own_code import is_own
from pipeline.models.base import LanguageModel
from pipeline.models.provenance import Training
from pipeline.tokenization.base import NO_TEXT

KEYED = False


def model_card(model: LanguageModel, training: Training, *, stock: bool, has_text: bool) -> str:
    settings = model.settings
    flags = ("--chat " if training.chat else "") + ("--trust-remote-code " if is_own(settings.arch) else "")
    kind = "chat model" if training.chat else "base model"
    library = "library_name: transformers\n" if stock else ""
    origin = "These are the weights that training starts from.\n\n"
    if training.val_loss is not None:
        origin = (
            f"These are the weights of the stage `{training.stage}` after {training.step:,} steps and "
            f"{training.tokens:,} tokens. Their validation loss is {training.val_loss:.4f}.\n\n"
        )
    use = f'    snakelm generate THIS_FOLDER {flags}--prompt "Hello"' if has_text else NO_TEXT[0].upper() + NO_TEXT[1:]
    return (
        f"---\n{library}pipeline_tag: text-generation\ntags: [snakelm]\n---\n\n"
        f"# A small {settings.arch} {kind}\n\n"
        f"Saved by snakelm: {model.parameter_counts()['parameters']:,} parameters in "
        f"{settings.layers} layers of width {settings.width}.\n\n{origin}"
        f"{use}\n\n"
        "A model of this size makes things up, and repeats the faults of its training text.\n"
    )
