"""Bits per byte for the time: snakelm with `minutes` and `size: auto`, against the tuned `transformers` baseline.

python -m benchmarks.race CORPUS VALIDATION [--ours 60 120] [--theirs 480] [--repeats 3] [--ids 4096]
python -m benchmarks.race CORPUS --search [--theirs 480]

The search for the baseline's settings scores on documents that are split off CORPUS, never on VALIDATION.
snakelm's time is its whole stage, with imports, a cold compile and validation. The baseline's is its steps alone.
`--theirs 0` leaves the baseline out, and `--ids auto` then leaves the vocabulary to snakelm.
`--other CHECKOUT` also runs another version of snakelm, for twice each of our times. `--arch` names a family.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.running import ROOT, command, figures_of, measure, timed_pretraining

TUNED = {"layers": 2, "width": 96, "rows": 8, "lr": 4e-3}
# The search tries each change on the best settings so far, and keeps it if it wins.
CHANGES = [{}, {"lr": 2e-3}, {"lr": 7e-3}, {"rows": 4}, {"rows": 16}, {"width": 128}, {"width": 64}]


def baseline(folder: Path, seconds: float, settings: dict[str, float]) -> dict[str, float]:
    flags = [word for key, value in settings.items() for word in (f"--{key}", value)]
    return figures_of("baseline", folder / "results", "--seconds", seconds, "--score", "--allocator", *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("validation", type=Path, nargs="?")
    parser.add_argument("--search", action="store_true")
    for name, default in (("theirs", 480), ("repeats", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--ours", type=int, nargs="+", default=[60, 120])
    parser.add_argument("--baseline", type=json.loads, default=TUNED, help="its settings, as --search prints them")
    parser.add_argument("--ids", type=lambda word: word if word == "auto" else int(word), default=4096)
    parser.add_argument("--other", type=Path)
    parser.add_argument("--arch")
    options = parser.parse_args()
    validation = None if options.search or not options.validation else str(options.validation.absolute())
    data = {"text": str(options.corpus.absolute()), "validation": validation}
    config: dict[str, object] = {"device": "cpu", "data": data, "tokenizer": {"vocab_size": options.ids}}
    config |= {"model": {"arch": options.arch}} if options.arch else {}
    roots = {"snakelm": ROOT} | ({"the other snakelm": options.other.absolute()} if options.other else {})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure(command(folder, config, "results/tokens/manifest.json"))
        if options.search:
            best, lowest = TUNED, float("inf")
            for change in CHANGES:
                run = baseline(folder, options.theirs, best | change)
                print(best | change, run, flush=True)
                if run["bits_per_byte"] < lowest:
                    best, lowest = best | change, run["bits_per_byte"]
            print("best:", json.dumps(best))
            return
        runs: dict[str, list[float]] = {}
        for repeat in range(options.repeats):
            turns = [("snakelm", seconds) for seconds in options.ours]
            if options.other:
                turns += [("the other snakelm", 2 * seconds) for seconds in options.ours]
            if options.theirs:
                turns.insert(1, ("transformers", options.theirs))
            for turn, (who, seconds) in enumerate(turns):
                seed = repeat * len(turns) + turn
                run = (
                    timed_pretraining(folder / "timed", config, seconds, seed, roots[who])
                    if who in roots
                    else baseline(folder, seconds, options.baseline)
                )
                runs.setdefault(f"{who} in {seconds} s", []).append(run["bits_per_byte"])
                print(who, seconds, run, flush=True)
    for label, scores in runs.items():
        print(f"{label}: {statistics.median(scores):.3f} bits per byte, the median of {len(scores)}")


if __name__ == "__main__":
    main()
