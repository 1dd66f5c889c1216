"""The `snakelm` command. Each subcommand imports only what it needs."""

import argparse
import io
import json
import logging
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import UserError

if TYPE_CHECKING:
    from pipeline.models.folders import SavedModel


def _init(arguments: argparse.Namespace) -> None:
    from pipeline.planning.wiring import DEFAULT_CONFIG, workflow_folder

    target = arguments.folder / DEFAULT_CONFIG.parent
    if target.exists():
        raise UserError(f"{target}: already exists, and init replaces nothing. Name another folder.")
    shutil.copytree(workflow_folder() / DEFAULT_CONFIG.parent, target, copy_function=shutil.copyfile)
    print(f"Wrote {arguments.folder / DEFAULT_CONFIG}, which is the demo. Edit it, or try it as it is:")
    print(f"  cd {shlex.quote(str(arguments.folder))} && snakelm run")


def _run(options: list[str]) -> None:
    """Becomes Snakemake, so that signals reach it. The workflow forwards them, and clears a dead run's lock."""
    from pipeline.config.loading import read_file
    from pipeline.cpus import available_cpus
    from pipeline.planning.wiring import workflow_folder

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="+", action="extend", default=[], type=Path)
    for path in parser.parse_known_args(options)[0].configfile:
        read_file(path)  # Snakemake's own message for bad YAML has no line.
    os.environ["SNAKELM_COMMAND"] = shlex.join(["snakelm", "run", *options])
    defaults = ["--cores", str(available_cpus()), "--snakefile", str(workflow_folder() / "Snakefile")]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "snakemake", *defaults, *options])


def _load(arguments: argparse.Namespace) -> "SavedModel":
    from pipeline.models.folders import load_model
    from pipeline.runtime import Runtime

    runtime = Runtime.start(arguments.device, "fp32")
    saved = load_model(arguments.model)
    saved.model.to(runtime.device)
    return saved


def _generate(arguments: argparse.Namespace) -> None:
    from pipeline.generation.sampling import Sampling, answer, continue_text

    saved, sampling = _load(arguments), Sampling(arguments.max_tokens, arguments.temperature, arguments.seed)
    prompt = os.fsencode(arguments.prompt).decode(errors="replace")
    if arguments.chat:
        print(answer(saved, {"messages": [{"role": "user", "content": prompt}]}, sampling).text)
    else:
        print(continue_text(saved, prompt, sampling).text)


def _score(arguments: argparse.Namespace) -> None:
    from pipeline.config.loading import RawConfig
    from pipeline.data.reading.ingest import Ingest
    from pipeline.data.reading.origins import open_source
    from pipeline.evaluation.likelihood import score_texts
    from pipeline.planning.files import list_files

    values = {"path": arguments.file, "text_column": arguments.text_column, "encoding": arguments.encoding}
    (source,) = RawConfig({"data": {"text": values}}, {"": "snakelm score"}).validate().data.text
    files, ingest = {} if source.url else list_files(source, "FILE").files, Ingest(source, "validation")
    with tempfile.TemporaryDirectory() as work:
        documents = ingest.documents(open_source(source, files, "validation", Path(work), {}))
        scores = score_texts(_load(arguments), (document.text for document in documents), arguments.seq_len)
    print(json.dumps(scores | {"dropped": ingest.counts(required=True)["dropped"]}))


def _project(folder: Path) -> Path:
    """Accepts the working directory of a run, or its `results/`."""
    if not folder.is_dir():
        raise UserError(f"{folder}: is not a folder")
    return folder.resolve().parent if (folder / ".store").is_dir() else folder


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
    from pipeline.planning.cleanup import prunable, prune_all

    configfiles = [path.absolute() for path in arguments.configfile]
    with chdir(_project(arguments.folder)):
        plan, items = prunable(configfiles, documents=arguments.documents)
        for item in items:
            print(f"{item.size / 1e6:10,.1f} MB  {item.entry.folder}  ({item.reason})")
        if not items:
            print("Nothing to free.")
        elif arguments.yes:
            print(f"Freed {prune_all(plan, items) / 1e6:,.1f} MB.")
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
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(action=action)
        return added

    command("init", _init, "Start a project in a folder").add_argument("folder", type=Path)
    command("run", None, "Run the workflow here; takes Snakemake's options")
    generate = command("generate", _generate, "Continue a prompt, or answer it")
    score = command("score", _score, "Print the bits per byte of a file, folder or glob as JSON")
    for added in (generate, score):
        added.add_argument("model", type=Path, help="a model folder, such as results/sft/model")
        added.add_argument("--device", default="auto")
    generate.add_argument("--prompt", required=True)
    generate.add_argument("--chat", action="store_true", help="take the prompt as a user's message")
    generate.add_argument("--temperature", type=_at_least(0, float), default=0.0, help="0, the default, is greedy")
    generate.add_argument("--max-tokens", type=_at_least(0, int), default=128)
    generate.add_argument("--seed", type=_at_least(0, int), default=0)
    score.add_argument("file")
    score.add_argument("--seq-len", type=_at_least(1, int), help="the window; by default the pretraining length")
    score.add_argument("--text-column")
    score.add_argument("--encoding")
    verify = command("verify", _verify, "Check every result against its manifest")
    verify.add_argument(
        "--repair", action="store_true", help="forget damaged results, so that the next run rebuilds them"
    )
    prune = command("prune", _prune, "List, or free, what the current config doesn't need")
    prune.add_argument("--yes", action="store_true", help="free it, instead of only listing it")
    prune.add_argument("--documents", action="store_true", help="also the intermediate documents of the current config")
    prune.add_argument("--configfile", nargs="+", type=Path, default=[], help="by default that of the last run")
    for added in (verify, prune):
        added.add_argument("folder", type=Path, nargs="?", default=Path())
    return parser


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can say what the terminal's encoding cannot.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pipeline").setLevel(logging.INFO)
    try:
        if sys.argv[1:2] == ["run"]:
            _run(sys.argv[2:])
        arguments = _parser().parse_args()
        arguments.action(arguments)
    except (UserError, OSError) as error:
        sys.exit(f"snakelm: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
