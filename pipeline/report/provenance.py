"""When a report's results were made, from what, and the command that makes them again."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from pipeline.report.runs import Run
from pipeline.report.sharing import ELSEWHERE, shareable_text

CONFIG_FILE = "reproduce.yaml"


def command(config: Mapping[str, Any]) -> str:
    """Shell lines that repeat the run. They hold the whole config, since its files may change and lack `--config`."""
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None)
    return f"cat > {CONFIG_FILE} <<'EOF'\n{text}EOF\nsnakelm run --configfile {CONFIG_FILE}"


def provenance(runs: Sequence[Run], config: Mapping[str, Any]) -> dict[str, Any]:
    jobs = [job for run in runs for job in run.jobs.values()]
    remote = {f"{key} {value}" for job in jobs for key, value in job.get("remote", {}).items()}
    return {
        "date": max(run.evaluated for run in runs if run.evaluated),
        "command": command(config),
        "lacks_folders": ELSEWHERE in command(config),
        "has_urls": "://" in command(config),
        "continued": sorted({job["continued_from"]["id"] for job in jobs if "continued_from" in job}),
        "versions": {name: version for job in jobs for name, version in job["versions"].items()},
        "files": sorted({(shareable_text(name), digest[:16]) for job in jobs for name, digest in job["files"].items()}),
        "remote": sorted(map(shareable_text, remote)),
    }
