"""The model card of a saved folder."""

import yaml

from pipeline.config.own_code import is_own
from pipeline.models.base import LanguageModel
from pipeline.models.provenance import TrainingInfo
from pipeline.tokenization.base import NO_TEXT

KEYED = False


def _metadata(training: TrainingInfo, *, stock: bool) -> str:
    lineage = training.lineage
    fields = {
        "library_name": "transformers" if stock else None,
        "pipeline_tag": "text-generation",
        "tags": ["snakelm"],
        "base_model": lineage.base_model,
        **lineage.licence,
        "datasets": lineage.datasets,
    }
    return yaml.safe_dump({key: value for key, value in fields.items() if value}, sort_keys=False)


def model_card(model: LanguageModel, training: TrainingInfo, *, stock: bool, has_text: bool) -> str:
    settings = model.settings
    flags = ("--chat " if training.chat else "") + ("--trust-remote-code " if is_own(settings.arch) else "")
    kind = "chat model" if training.chat else "base model"
    base = training.lineage.base_model
    title = f"A {kind} from {base}" if base else f"A small {settings.arch} {kind}"
    origin = "These are the weights that training starts from.\n\n"
    if training.step or training.val_loss is not None:
        loss = "" if training.val_loss is None else f" Their validation loss is {training.val_loss:.4f}."
        origin = (
            f"These are the weights of the stage `{training.stage}` after {training.step:,} steps and "
            f"{training.tokens:,} tokens.{loss}\n\n"
        )
    use = f'    snakelm generate THIS_FOLDER {flags}--prompt "Hello"' if has_text else NO_TEXT[0].upper() + NO_TEXT[1:]
    if training.answers and training.answers.is_structured:
        what = f"one of {len(training.answers.labels):,} labels" if training.answers.labels else "JSON"
        use = (
            f"It was trained for one job, and answers with {what}. `config.json` has the format, under "
            "`snakelm.training.answers`.\n\n    snakelm predict THIS_FOLDER inputs.csv --output predictions.csv"
        )
    return (
        f"---\n{_metadata(training, stock=stock)}---\n\n"
        f"# {title}\n\n"
        f"Saved by snakelm: {model.parameter_counts()['parameters']:,} parameters in "
        f"{settings.layers} layers of width {settings.width}.\n\n{origin}"
        f"{use}\n\n"
        "A model of this size makes things up, and repeats the faults of its training text.\n"
    )
