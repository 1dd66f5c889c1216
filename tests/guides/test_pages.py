"""What can be checked of the walk-throughs without running them, and the means by which they are run."""

import re

import pytest
import yaml

from pipeline.config.base import nested
from pipeline.config.experiments import expand
from pipeline.config.loading import RawConfig
from tests.guides import test_walkthroughs
from tests.guides.pages import FENCED, GUIDES, Commands, File, Reader, blocks_of, match_output
from tests.projects import ROOT

PAGES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(GUIDES.glob("*.md"))}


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
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"), ROOT / "examples" / "README.md"):
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", page.read_text(encoding="utf-8"))):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []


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


def test_a_command_that_fails_within_a_block_is_noticed(tmp_path):
    with pytest.raises(AssertionError):
        Reader(tmp_path / "work", shrink=1).run("false | cat\ntrue")
