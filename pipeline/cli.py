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

from pipeline.config.answers import CHAT_TEMPERATURE
from pipeline.config.data_roles import INSPECTED_ROLES
from pipeline.errors import UserError
from pipeline.machine import OUT_OF_MEMORY, is_out_of_memory

if TYPE_CHECKING:
    from pipeline.config.data import Source
    from snakelm.api import Model

    Commands = argparse._SubParsersAction[argparse.ArgumentParser]

Action = Callable[[argparse.Namespace], None]
ASSIGNMENTS: dict[str, Any] = {"action": "append", "default": [], "metavar": "KEY=VALUE"}
KEY_VARIABLE = "SNAKELM_API_KEY"
QUANTIZE: dict[str, Any] = {"choices": ["int8"], "help": "decode from 8-bit weights, which is faster on a CPU"}
CONFIG_FILES: dict[str, Any] = {"nargs": "+", "type": Path, "default": [], "metavar": "FILE"}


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
    quantize = getattr(arguments, "quantize", None)
    return load(arguments.model, device, changes, quantize=quantize, trust_remote_code=arguments.trust_remote_code)


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("max_tokens", "temperature", "seed", "top_k", "top_p", "repetition_penalty")
    return {name: getattr(arguments, name) for name in names}


def _as_text(argument: str) -> str:
    """Replaces the bytes of a command-line argument that are not valid UTF-8."""
    return os.fsencode(argument).decode(errors="replace")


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
    if arguments.temperature is None:
        arguments.temperature = model.saved.answers.temperature()
    converse(model.chat(arguments.system and _as_text(arguments.system), **_sampling(arguments)))


def _source(values: dict[str, Any], command: str) -> "Source":
    from pipeline.config.loading import RawConfig

    (source,) = RawConfig({"data": {"text": values}}, {"": f"snakelm {command}"}).validate().data.text
    return source


def _predict(arguments: argparse.Namespace) -> None:
    from pipeline.data.sources.listing import list_files
    from pipeline.generation.file_prediction import check_output, predict_file

    values = {"path": arguments.file, "columns": {"prompt": arguments.column}, "encoding": arguments.encoding}
    source = _source(values, "predict")
    files = {} if source.url else list_files(source, "FILE").files
    check_output(arguments.output, files.values(), overwrite=arguments.overwrite)
    outcome = predict_file(_load(arguments).saved, source, files, arguments.output)
    lines = [f"Wrote {outcome.rows:,} {'row' if outcome.rows == 1 else 'rows'} to {arguments.output}."]
    if outcome.unanswered:
        column = outcome.renamed.get("error", "error")
        lines.append(f"{outcome.unanswered:,} got no prediction. The column '{column}' says why.")
    lines += [f"The file has a column '{name}', so the new one is '{new}'." for name, new in outcome.renamed.items()]
    if outcome.skipped:
        lines.append(f"Left out: {outcome.skipped}.")
    print("\n".join(lines), file=sys.stderr)


def _serve(arguments: argparse.Namespace) -> None:
    from pipeline.server.app import listen, server_for
    from pipeline.server.guard import is_loopback

    host = arguments.host
    key = arguments.api_key or os.environ.get(KEY_VARIABLE)
    server = server_for(_load(arguments).saved, arguments.model, host, key, arguments.max_request_bytes)
    with listen(host, arguments.port) as listener:
        if not (key or is_loopback(host)):
            print(f"snakelm: anyone who can reach {host} can use the model. Set {KEY_VARIABLE}.", file=sys.stderr)
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(f"Serving {arguments.model} at http://{address}/v1. Ctrl-C ends it.", file=sys.stderr, flush=True)
        server.run([listener])


def _report(arguments: argparse.Namespace) -> None:
    from pipeline.engine.planning.pruning import last_plan
    from pipeline.engine.snakemake.partial_report import compare_finished_runs
    from pipeline.stages.planning.registry import the_pipeline

    with chdir(_project(arguments.folder)):
        print(compare_finished_runs(last_plan(the_pipeline(), [])))


def _score(arguments: argparse.Namespace) -> None:
    from pipeline.data.ingest import Ingest
    from pipeline.data.reader import SourceReader
    from pipeline.data.sources.listing import list_files

    values = {"path": arguments.file, "text_column": arguments.text_column, "encoding": arguments.encoding}
    source = _source(values, "score")
    files = {} if source.url else list_files(source, "FILE").files
    with tempfile.TemporaryDirectory() as work:
        reader = SourceReader(source, "validation", Path(work))
        ingest = Ingest(reader)
        scores = _load(arguments).score((document.text for document in ingest.documents(files)), arguments.seq_len)
    if reader.stats.skipped.counts:
        print(f"snakelm: skipped {reader.stats.skipped}", file=sys.stderr)
    print(json.dumps(scores | {"dropped": ingest.counts(required=True)["dropped"]}))


def _inspect(arguments: argparse.Namespace) -> None:
    from pipeline.config.loading import override, read_assignments, read_config
    from pipeline.config.setup import read_setup
    from pipeline.data.inspecting import describe, in_config, sample

    setup = read_setup(read_config(arguments.configfile)) if arguments.configfile else None
    values, role = in_config(arguments.source, setup)
    values = override(values, read_assignments(arguments.set))
    source = _source(values, "inspect")
    include_reasoning = bool(setup and setup.config.data.include_reasoning)
    found = sample(source, arguments.role or role, max(1, arguments.examples), include_reasoning=include_reasoning)
    for line in describe(found, source, arguments.examples, setup, include_reasoning=include_reasoning):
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
        print("The next run will restore or recompute these files.")
    else:
        raise UserError(
            f"{len(found.problems)} of {found.checked:,} files are damaged. --repair lets the next run rebuild them."
        )


def _prune(arguments: argparse.Namespace) -> None:
    from pipeline.engine.planning.pruning import last_plan, prunable, prune_all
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


def _add_command(commands: "Commands", name: str, action: Action | None, summary: str) -> argparse.ArgumentParser:
    """A command without an action passes all of its options on, `--help` included."""
    parser = commands.add_parser(name, help=summary, description=summary, add_help=action is not None)
    parser.set_defaults(action=action)
    return parser


def _add_setup_commands(commands: "Commands") -> None:
    init = _add_command(commands, "init", _init, "Create a project with the demo's config and one for your own data")
    init.add_argument("folder", type=Path, help="the project's folder, which is created if it doesn't exist")

    _add_command(commands, "run", None, "Train and evaluate. Takes Snakemake's options, such as --configfile and -n")

    add = _add_command(commands, "inspect", _inspect, "Show how data is read and which tokens are trained").add_argument
    add("source", help="a file, folder, glob or URL, or a Hub data set that the config names")
    add("--as", dest="role", choices=INSPECTED_ROLES, help="read it as this kind of data (default: guessed)")
    add("--configfile", **CONFIG_FILES, help="use this config's chat template and its settings for the source")
    add("--set", **ASSIGNMENTS, help="set a config key of the source, such as columns.prompt=Title")
    add("--examples", type=_at_least(0, int), default=3, metavar="N", help="examples to show (default: %(default)s)")

    add = _add_command(commands, "doctor", _doctor, "Check that training works on this machine's devices").add_argument
    add("--device", action="append", default=[], help="such as cuda:1 or jax:tpu (default: all that PyTorch finds)")
    add("--compile", action="store_true", help="also try torch.compile, which takes minutes")


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a model folder such as results/sft/model, an id from `snakelm runs`, or a Hub name")
    add("--device", default="auto", help="such as cpu, cuda or mps (default: a GPU if there is one)")
    add("--set", **ASSIGNMENTS, help="override a config key under `model:`, such as grammar.mode=balanced")
    add("--trust-remote-code", action="store_true", help="allow the model's own Python code to run")


def _add_sampling_options(parser: argparse.ArgumentParser, *, temperature: float | None, max_tokens: int) -> None:
    add = parser.add_argument_group("sampling").add_argument
    count = _at_least(0, int)
    default = f"{CHAT_TEMPERATURE}, and 0 for labels or JSON" if temperature is None else temperature
    add("--temperature", type=_at_least(0, float), default=temperature, help=f"0 is greedy (default: {default})")
    add("--top-k", type=int, default=0, metavar="K", help="sample only from the K likeliest tokens (default: all)")
    add("--top-p", type=float, default=1.0, metavar="P", help="nucleus sampling: keep this much probability mass")
    add("--repetition-penalty", type=float, default=1.0, metavar="X", help="above 1, earlier tokens become less likely")
    add("--max-tokens", type=count, default=max_tokens, metavar="N", help="the longest output (default: %(default)s)")
    add("--seed", type=count, default=0, help="the random seed (default: %(default)s)")
    add("--quantize", **QUANTIZE)


def _add_model_commands(commands: "Commands") -> None:
    generate = _add_command(commands, "generate", _generate, "Continue a prompt, or answer it with --chat")
    add = generate.add_argument
    add("--prompt", required=True, help="the text to continue, or the question to answer")
    add("--chat", action=argparse.BooleanOptionalAction, help="send the prompt as a user's message, or as plain text")
    add("--stats", action="store_true", help="print decoding statistics, such as forward passes, to stderr")
    _add_model_options(generate)
    _add_sampling_options(generate, temperature=0.0, max_tokens=128)

    chat = _add_command(commands, "chat", _chat, "Talk to a model. /reset starts a new conversation, and /exit ends")
    chat.add_argument("--system", metavar="TEXT", help="a system prompt")
    _add_model_options(chat)
    _add_sampling_options(chat, temperature=None, max_tokens=256)

    score = _add_command(commands, "score", _score, "Print a model's bits per byte on a text, as JSON")
    _add_model_options(score)
    add = score.add_argument
    add("file", help="the text: a file, folder, glob or URL")
    add("--seq-len", type=_at_least(1, int), metavar="N", help="tokens per window (default: as in pretraining)")
    add("--text-column", metavar="NAME", help="the column that holds the text (default: found by its name)")
    add("--encoding", help="the text's encoding (default: detected)")


def _add_job_commands(commands: "Commands") -> None:
    predict = _add_command(commands, "predict", _predict, "Add a prediction and its confidence to each row of a file")
    _add_model_options(predict)
    add = predict.add_argument
    add("file", help="the inputs: a file, folder, glob or URL")
    add("--output", type=Path, required=True, metavar="OUT", help="a new .csv, .xlsx or .jsonl file")
    add("--overwrite", action="store_true", help="replace OUT if it exists")
    add("--column", action="append", metavar="NAME", help="a column of the input (default: as in training)")
    add("--encoding", help="the file's encoding (default: detected)")
    add("--quantize", **QUANTIZE)

    serve = _add_command(commands, "serve", _serve, "Offer a model through OpenAI's API")
    _add_model_options(serve)
    add = serve.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this machine only)")
    add("--port", type=_at_least(0, int), default=8000, metavar="N", help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"require this key (default: {KEY_VARIABLE}, which other users cannot see)")
    add("--max-request-bytes", type=_at_least(1, int), default=2**20, metavar="N", help="(default: %(default)s)")
    add("--quantize", **QUANTIZE)


def _add_results_commands(commands: "Commands") -> None:
    report = _add_command(commands, "report", _report, "Write the report from the experiments that have finished")

    runs = _add_command(commands, "runs", _runs, "List all stored training runs, finished or not")
    runs.add_argument("--json", action="store_true", help="print JSON, with every setting in which the runs differ")

    verify = _add_command(commands, "verify", _verify, "Check every result and checkpoint against its checksum")
    verify.add_argument("--repair", action="store_true", help="mark damaged results for the next run to rebuild")

    prune = _add_command(commands, "prune", _prune, "List or delete the stored results that the config doesn't need")
    add = prune.add_argument
    add("--yes", action="store_true", help="delete them, instead of only listing them")
    add("--documents", action="store_true", help="include the intermediate documents, which retrains nothing")
    add("--states", action="store_true", help="include the optimiser states that continue_from needs")
    add("--configfile", **CONFIG_FILES, help="the config whose results to keep (default: that of the last run)")

    for parser in (report, runs, verify, prune):
        parser.add_argument("folder", type=Path, nargs="?", default=Path(), help="the project (default: this folder)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="snakelm",
        description="Train a small language model on your own text and chats.",
        epilog="To begin: snakelm init my-model && cd my-model && snakelm run",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_setup_commands(commands)
    _add_model_commands(commands)
    _add_job_commands(commands)
    _add_results_commands(commands)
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
