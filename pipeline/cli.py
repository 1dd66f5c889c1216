"""The `snakelm` command. Each subcommand imports only what it needs."""

import argparse
import io
import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import UserError
from pipeline.machine import OUT_OF_MEMORY, is_out_of_memory

if TYPE_CHECKING:
    from snakelm.api import Model


def _init(arguments: argparse.Namespace) -> None:
    from pipeline.engine.snakemake.projects import init

    init(arguments.folder)


def _run(options: list[str]) -> None:
    from pipeline.engine.snakemake.projects import run

    run(options)


def _load(arguments: argparse.Namespace) -> "Model":
    from pipeline.config.loading import read_assignments
    from pipeline.devices.runtime import Runtime
    from snakelm.api import load

    device = Runtime.start(arguments.device, "fp32").name
    changes = read_assignments(arguments.set)
    return load(arguments.model, device, changes, trust_remote_code=arguments.trust_remote_code)


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("max_tokens", "temperature", "seed", "top_k", "top_p", "repetition_penalty")
    return {name: getattr(arguments, name) for name in names}


def _as_text(word: str) -> str:
    return os.fsencode(word).decode(errors="replace")


def _generate(arguments: argparse.Namespace) -> None:
    from pipeline.generation.text import summary

    model = _load(arguments)
    if arguments.chat is None and model.saved.training.chat:
        hint = "is a chat model, and the prompt is continued as plain text. To have it answered, add --chat."
        print(f"snakelm: {arguments.model} {hint}", file=sys.stderr)
    completion = model.completion(_as_text(arguments.prompt), chat=bool(arguments.chat), **_sampling(arguments))
    print(completion.complete().text)
    if arguments.stats:
        print(json.dumps(summary([completion])), file=sys.stderr)


def _chat(arguments: argparse.Namespace) -> None:
    from pipeline.generation.terminal import converse

    model = _load(arguments)
    if not model.saved.training.chat:
        print(f"snakelm: {arguments.model} was not fine-tuned on chats, so it may not answer.", file=sys.stderr)
    converse(model.chat(arguments.system and _as_text(arguments.system), **_sampling(arguments)))


def _report(arguments: argparse.Namespace) -> None:
    from pipeline.engine.jobs.partial_report import compare_finished_runs
    from pipeline.engine.planning.cleanup import last_plan
    from pipeline.stages.planning.registry import the_pipeline

    with chdir(_project(arguments.folder)):
        print(compare_finished_runs(last_plan(the_pipeline(), [])))


def _score(arguments: argparse.Namespace) -> None:
    from pipeline.config.loading import RawConfig
    from pipeline.data.ingest import Ingest
    from pipeline.data.reader import SourceReader
    from pipeline.data.sources.listing import list_files

    values = {"path": arguments.file, "text_column": arguments.text_column, "encoding": arguments.encoding}
    (source,) = RawConfig({"data": {"text": values}}, {"": "snakelm score"}).validate().data.text
    files = {} if source.url else list_files(source, "FILE").files
    with tempfile.TemporaryDirectory() as work:
        reader = SourceReader(source, "validation", Path(work))
        ingest = Ingest(reader)
        scores = _load(arguments).score((document.text for document in ingest.documents(files)), arguments.seq_len)
    if reader.stats.skipped.counts:
        print(f"snakelm: skipped {reader.stats.skipped}", file=sys.stderr)
    print(json.dumps(scores | {"dropped": ingest.counts(required=True)["dropped"]}))


def _inspect(arguments: argparse.Namespace) -> None:
    from pipeline.config.loading import RawConfig, override, read_assignments, read_config
    from pipeline.config.setup import read_setup
    from pipeline.data.inspecting import describe, in_config, sample

    setup = read_setup(read_config(arguments.configfile)) if arguments.configfile else None
    values, role = in_config(arguments.source, setup)
    values = override(values, read_assignments(arguments.set))
    (source,) = RawConfig({"data": {"text": values}}, {"": "snakelm inspect"}).validate().data.text
    reasons = bool(setup and setup.config.data.include_reasoning)
    role = {"benchmark": "task"}.get(arguments.role, arguments.role) or role
    found = sample(source, role, max(1, arguments.examples), include_reasoning=reasons)
    for line in describe(found, source, arguments.examples, setup, include_reasoning=reasons):
        print(line)


def _doctor(arguments: argparse.Namespace) -> None:
    from pipeline.doctor.report import examine

    if not examine(arguments.device, compiled=arguments.compile):
        sys.exit(1)


def _project(folder: Path) -> Path:
    """Accepts the working directory of a run, or its `results/`."""
    if not folder.is_dir():
        raise UserError(f"{folder}: is not a folder")
    return folder.resolve().parent if (folder / ".store").is_dir() else folder


def _runs(arguments: argparse.Namespace) -> None:
    from pipeline.config.training_stages import STAGES
    from pipeline.engine.planning.run_table import as_lines, as_records
    from pipeline.store.jobs import STORE
    from pipeline.store.runs import stored_runs

    runs = stored_runs(_project(arguments.folder) / STORE, STAGES)
    if arguments.json:
        print(json.dumps(as_records(runs), indent=1))
    else:
        print("\n".join(as_lines(runs)) if runs else f"{arguments.folder.resolve()} holds no training runs yet.")


def _verify(arguments: argparse.Namespace) -> None:
    from pipeline.store.verifying import verify

    results = _project(arguments.folder) / "results"
    found = verify(results if results.is_dir() else arguments.folder, repair=arguments.repair)
    for problem in found.problems:
        print(problem)
    if not found.problems:
        print(f"All {found.checked:,} files match their manifests.")
    elif arguments.repair:
        print("The next run restores or recomputes these.")
    else:
        raise UserError(
            f"{len(found.problems)} of {found.checked:,} files are damaged. --repair lets the next run rebuild them."
        )


def _prune(arguments: argparse.Namespace) -> None:
    from pipeline.engine.planning.cleanup import last_plan, prunable, prune_all
    from pipeline.stages.planning.registry import the_pipeline

    configfiles = [path.absolute() for path in arguments.configfile]
    with chdir(_project(arguments.folder)):
        plan = last_plan(the_pipeline(), configfiles)
        items = prunable(plan, documents=arguments.documents, states=arguments.states)
        for item in items:
            print(f"{item.size / 1e6:10,.1f} MB  {item.folder}  ({item.reason})")
        if not items:
            print("Nothing to free.")
        elif arguments.yes:
            print(f"Freed {prune_all(items) / 1e6:,.1f} MB.")
        else:
            print(f"Would free {sum(item.size for item in items) / 1e6:,.1f} MB. Add --yes to do it.")


def _at_least(least: int, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < 2**63:
            raise argparse.ArgumentTypeError(f"expected at least {least}, found {text}")
        return kind(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="snakelm", description="From text and chats to a small chat model.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, action: Callable[[argparse.Namespace], None] | None, summary: str
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, add_help=action is not None)
        added.set_defaults(action=action)
        return added

    command("init", _init, "Start a project in a folder: the demo, and a config for your own data").add_argument(
        "folder", type=Path
    )
    command(
        "run", None, "Run the workflow, or this folder's Snakefile; takes Snakemake's options, and -p shows all output"
    )
    add = command("inspect", _inspect, "Show how a source will be read, and what of it is trained").add_argument
    add("source", help="a file, folder, glob or URL, or a Hub data set that the config names")
    add(
        "--as",
        dest="role",
        choices=("text", "chats", "preferences", "problems", "benchmark"),
        help="by default by its shape",
    )
    add("--configfile", nargs="+", type=Path, default=[], help="take its chat template, and its keys for this source")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a source's key, such as columns.prompt=Title")
    add("--examples", type=_at_least(0, int), default=3, help="how many to show; default %(default)s")
    add = command("doctor", _doctor, "Check this machine's devices, and print a report for a bug report").add_argument
    add("--device", action="append", default=[], help="such as cuda:1 or jax:tpu; by default all that PyTorch finds")
    add("--compile", action="store_true", help="try the models compiled, which takes minutes")
    generate = command("generate", _generate, "Continue a prompt, or answer it")
    chat = command("chat", _chat, "Talk to a model. /reset forgets the conversation, and /exit or Ctrl-D ends it")
    score = command("score", _score, "Print the bits per byte of a file, folder or glob as JSON")
    for added in (generate, chat, score):
        added.add_argument("model", help="a model folder, such as results/sft/model, a run's id or a Hub name")
        added.add_argument("--device", default="auto")
        added.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="a model key, such as grammar.mode=balanced"
        )
        added.add_argument("--trust-remote-code", action="store_true", help="run the code that the model brings")
    for added, temperature, tokens in ((generate, 0.0, 128), (chat, 0.7, 256)):
        add = added.add_argument
        add("--temperature", type=_at_least(0, float), default=temperature, help="0 is greedy; default %(default)s")
        add("--top-k", type=int, default=0, help="draw only from so many of the likeliest tokens")
        add("--top-p", type=float, default=1.0, help="draw only from the likeliest tokens with this total probability")
        add("--repetition-penalty", type=float, default=1.0, help="above 1, tokens so far become less likely")
        add("--max-tokens", type=_at_least(0, int), default=tokens, help="default %(default)s")
        add("--seed", type=_at_least(0, int), default=0)
    generate.add_argument("--prompt", required=True)
    generate.add_argument("--chat", action=argparse.BooleanOptionalAction, help="take the prompt as a user's message")
    generate.add_argument("--stats", action="store_true", help="print passes, loops and accepted drafts to stderr")
    chat.add_argument("--system", help="a system prompt")
    report = command("report", _report, "Write the report of the experiments that have finished so far")
    score.add_argument("file")
    score.add_argument("--seq-len", type=_at_least(1, int), help="the window; by default the pretraining length")
    score.add_argument("--text-column")
    score.add_argument("--encoding")
    runs = command("runs", _runs, "List the stored training runs, finished or not")
    runs.add_argument("--json", action="store_true", help="as a list of objects, with all differing settings")
    verify = command("verify", _verify, "Check every result against its manifest")
    verify.add_argument(
        "--repair", action="store_true", help="forget damaged results, so that the next run rebuilds them"
    )
    prune = command("prune", _prune, "List, or free, what the current config doesn't need")
    prune.add_argument("--yes", action="store_true", help="free it, instead of only listing it")
    prune.add_argument("--documents", action="store_true", help="also the intermediate documents of the current config")
    prune.add_argument("--states", action="store_true", help="also the optimiser states that continue_from needs")
    prune.add_argument("--configfile", nargs="+", type=Path, default=[], help="by default that of the last run")
    for added in (runs, verify, prune, report):
        added.add_argument("folder", type=Path, nargs="?", default=Path())
    return parser


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can say what the terminal's encoding cannot.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pipeline").setLevel(logging.INFO)
    try:
        parser = _parser()
        arguments, others = parser.parse_known_args()
        if arguments.action is None:
            _run(others)
        if others:
            parser.error(f"unrecognized arguments: {' '.join(others)}")
        arguments.action(arguments)
    except UserError as error:
        sys.exit(f"snakelm: error: {error}")
    except Exception as error:
        if not (is_out_of_memory(error) or isinstance(error, OSError)):
            raise
        sys.exit(f"snakelm: error: {OUT_OF_MEMORY if is_out_of_memory(error) else error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
