"""Checks the links, configs and commands of the manual without running them, and the code that follows a guide."""

import re
import shlex

import pytest
import yaml

from pipeline import cli
from pipeline.config.base import nested
from pipeline.config.experiments import expand
from pipeline.config.loading import RawConfig
from tests.guides import test_walkthroughs
from tests.guides.pages import FENCED, GUIDES, Commands, File, Reader, blocks_of, commands_of, match_output
from tests.projects import ROOT

PAGES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(GUIDES.glob("*.md"))}
TOPICS = (
    "data",
    "training",
    "post-training",
    "labels-and-json",
    "evaluation",
    "using",
    "hardware",
    "models",
    "extending",
)
MANUAL = [ROOT / "README.md", *(ROOT / "docs" / f"{topic}.md" for topic in TOPICS)]
TEXT_SUFFIXES = ("", ".py", ".smk", ".yaml", ".jinja", ".rst")


def first_config(name):
    return next(block.text for block in blocks_of(PAGES[name]) if isinstance(block, File) and block.name == "my.yaml")


def quoted(name):
    return re.findall(r"`([^`]+)`", FENCED.sub("", PAGES[name]))


@pytest.mark.parametrize("name", PAGES)
def test_each_page_is_followed_by_a_test_and_has_no_command_outside_its_blocks(name):
    assert hasattr(test_walkthroughs, f"test_{name.replace('-', '_')}")
    scripts = "".join(block.script for block in blocks_of(PAGES[name]) if isinstance(block, Commands))
    commands = [words for words in quoted(name) if re.match(r"(snakelm|snakemake|ollama|squeue|pip) ", words)]
    assert [command for command in commands if command not in scripts] == []


@pytest.mark.parametrize("name", PAGES)
def test_the_settings_that_a_page_advises_fit_its_config(name):
    advice = [words for words in quoted(name) if re.match(r"[\w.]+: |\{", words)]
    assert advice
    for words in advice:
        raw = RawConfig(yaml.safe_load(first_config(name)), {}).merged(RawConfig(nested(yaml.safe_load(words)), {}))
        raw.validate()
        for point in expand(RawConfig(raw.values | {"experiments": {}}, {})):  # Those need the reader's modules.
            point.raw.validate()


def test_the_cluster_runs_the_same_config():
    assert first_config("cluster") == first_config("own-documents")


def test_links_between_the_pages_of_the_manual_lead_to_a_file_and_a_heading():
    broken = []
    patterns = ("*.md", "docs/**/*.md", "config/*.md", "examples/*.md")
    for page in (page for pattern in patterns for page in ROOT.glob(pattern)):
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", page.read_text(encoding="utf-8"))):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken, "\n".join(broken)


def test_the_pages_that_code_and_configs_name_exist():
    folders = ("pipeline", "snakelm", "rules", "config", "profiles", "examples", "benchmarks")
    files = [ROOT / "Snakefile", *(path for folder in folders for path in (ROOT / folder).rglob("*"))]
    texts = [path.read_text(encoding="utf-8") for path in files if path.suffix in TEXT_SUFFIXES and path.is_file()]
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert "docs/extending.md" in named
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_configs_in_the_manual_are_valid(page, monkeypatch):
    for example in ("own-model", "own-loss"):
        monkeypatch.syspath_prepend(ROOT / "examples" / example)
    configs = fenced_blocks(page, "yaml")
    assert configs or page.name == "using.md"
    for text in configs:
        shown = RawConfig(yaml.safe_load(text), {})
        if "data" not in shown.values:
            shown = RawConfig({"data": {"text": "corpus/", "chats": "chats.jsonl"}}, {}).merged(shown)
        shown.validate()
        for point in expand(shown):
            point.raw.validate()


def test_the_snakelm_commands_in_the_manual_have_valid_options():
    lines = [line for page in MANUAL for script in fenced_blocks(page, "sh") for line in commands_of(script)]
    commands = [shlex.split(line.partition("&&")[0], comments=True) for line in lines if line.startswith("snakelm ")]
    assert len(commands) > 10
    for _, *arguments in commands:
        _, unknown = cli._parser().parse_known_args(arguments)
        assert arguments[0] == "run" or not unknown


def fenced_blocks(page, language):
    return [text for found, text in FENCED.findall(page.read_text(encoding="utf-8")) if found == language]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", ["```bash\nls\n```\n", "```yaml\na: 1\n```\n", "```text\na\n```\n", " ```sh\nls\n ```"]
)
def test_a_block_that_would_not_run_is_refused(page):
    with pytest.raises(AssertionError):
        blocks_of(page)


def test_shown_output_may_differ_only_in_numbers_ids_and_what_it_leaves_out():
    shown = "pretrain-0123abcd  1,200 steps in 3 min\n…\nscore 1.5, …\n"
    printed = "first\npretrain-ffff0000 20 steps in 4 s\nmore\nscore 12.25, and so on\n"
    assert match_output(shown, printed) == {"pretrain-0123abcd": "pretrain-ffff0000"}
    for other in (printed.replace("steps", "epochs"), "\n".join(reversed(printed.splitlines()))):
        with pytest.raises(AssertionError, match="the page shows"):
            match_output(shown, other)


def test_a_command_that_fails_within_a_pipe_is_noticed(tmp_path):
    with pytest.raises(AssertionError):
        Reader(tmp_path / "work", shrink=1).shell("false | cat")
