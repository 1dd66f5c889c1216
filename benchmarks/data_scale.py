"""Time and memory of the data stages at two sizes, and tokenising against `datasets.map`.

python -m benchmarks.data_scale CORPUS.jsonl [--sizes 100 1000]

Each document is random runs of eight words from the corpus, so none is a duplicate. datatrove is
measured too, if it is installed.
"""

import argparse
import importlib.util
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.running import command, measure, result
from pipeline.data.token_files import write_tokens
from pipeline.machine import available_cpus
from pipeline.tokenization.base import END_OF_TEXT, load_tokenizer

VOCAB_SIZE = 16_384


def write_corpus(source: Path, target: Path, megabytes: int) -> None:
    words = " ".join(json.loads(line)["text"] for line in source.read_bytes().splitlines()).split(" ")
    runs = [json.dumps(" ".join(words[at : at + 8]), ensure_ascii=False)[1:-1] for at in range(0, len(words), 3)]
    random, size = np.random.default_rng(0), 0
    with target.open("wb") as file:
        while size < megabytes * 1e6:
            text = " ".join([runs[index] for index in random.integers(len(runs), size=100).tolist()])
            size += file.write(f'{{"text": "{text}"}}\n'.encode())


def tokenisers(results: Path, scratch: Path, cores: int) -> dict[str, Callable[[], object]]:
    """Each reads the same documents and writes their ids to disk, with the same merges."""
    import datasets
    import tokenizers

    datasets.disable_progress_bars()
    documents, description = min(results.glob("data/train*.parquet")), results / "tokenizer" / "tokenizer.json"
    plain = json.loads(description.read_text()) | {"normalizer": None}  # Theirs needn't pay for our escapes.
    theirs = tokenizers.Tokenizer.from_str(json.dumps(plain))
    theirs.save(str(scratch.with_suffix(".json")))
    rows = datasets.Dataset.from_parquet(str(documents), cache_dir=str(scratch.with_suffix(".cache")))

    def mapped(processes: int | None) -> object:
        return rows.map(
            lambda batch: {"ids": [one.ids for one in theirs.encode_batch_fast(batch["text"])]},
            batched=True,
            remove_columns=rows.column_names,
            num_proc=processes,
            cache_file_name=str(scratch / "ids.arrow"),
            new_fingerprint="benchmark",
        )

    def datatrove() -> object:
        from datatrove.pipeline.readers import ParquetReader
        from datatrove.pipeline.tokens import DocumentTokenizer

        reader = ParquetReader(str(documents.parent), glob_pattern=documents.name, read_metadata=False)
        name = str(scratch.with_suffix(".json"))
        return DocumentTokenizer(str(scratch), name, eos_token=END_OF_TEXT, shuffle_documents=False).run(reader.run())

    ours = load_tokenizer(results / "tokenizer")
    return {
        "snakelm": lambda: write_tokens(documents, ours, scratch / "tokens.bin", cores),
        "datasets.map, processes": lambda: mapped(cores),
        "datasets.map, threads": lambda: mapped(None),
    } | ({"datatrove": datatrove} if importlib.util.find_spec("datatrove") else {})


def race_tokenisers(folder: Path, repeats: int) -> None:
    scratch, counts = folder / "scratch", result(folder, "data/manifest.json")["counts"]
    contenders = tokenisers(folder / "results", scratch, available_cpus())
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            scratch.mkdir()
            started = time.monotonic()
            run()
            times[name].append(time.monotonic() - started)
            shutil.rmtree(scratch)
    medians = {name: statistics.median(own) for name, own in times.items()}
    for name, seconds in medians.items():
        rate = counts["train_bytes"] / 1e6 / seconds
        print(f"{name:26}{rate:6.1f} MB/s   snakelm is {seconds / medians['snakelm']:.2f}× as fast", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSONL with a text column")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000], help="in MB; the first at most 256")
    parser.add_argument("--repeats", type=int, default=1)
    options, first = parser.parse_args(), None
    for megabytes in options.sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_corpus(options.corpus, folder / "corpus.jsonl", megabytes)
            config = {"data": {"text": "corpus.jsonl"}, "tokenizer": {"vocab_size": VOCAB_SIZE}}
            arguments = command(folder, config, "results/tokens/manifest.json")
            seconds, peak, _ = measure(arguments)
            idle = measure([*arguments, "--dry-run"])[0]
            disk = sum({path.stat().st_ino: path.stat().st_size for path in folder.glob("results/**/*")}.values())
            tokens = result(folder, "tokens/manifest.json")["counts"]["tokens"]
            print(
                f"{megabytes} MB: {seconds:.0f} s ({seconds / (first or seconds):.1f}×), peak {peak / 1e9:.2f} GB, "
                f"{tokens:,} tokens, {disk / tokens:.2f} GB of disk per billion, idle dry run {idle:.1f} s, "
                f"dropped {result(folder, 'data/manifest.json')['counts']['dropped']}",
                flush=True,
            )
            if first is None:
                first = seconds
                race_tokenisers(folder, options.repeats)


if __name__ == "__main__":
    main()
