"""Applies the examples of docs/development.md to a copy of snakelm, as a developer would."""

import re
import subprocess
import sys

from tests.projects import ROOT


def code_blocks(heading, page=ROOT / "docs" / "development.md"):
    """The contents of the fenced code blocks in the section with this `##` heading, in order."""
    _, found, rest = page.read_text().partition(f"\n## {heading}\n")
    assert found, f"{page.name} has no section '{heading}'"
    section = rest.partition("\n## ")[0]
    return re.findall(r"^```\w*\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


class Checkout:
    """A copy of snakelm's code for a test to edit. From now on, `project.snakemake` runs the copy."""

    def __init__(self, project):
        self.project = project
        self.root = project.copy_code()

    def write(self, name, code):
        """Adds a new file."""
        assert not (self.root / name).exists()
        (self.root / name).write_text(code)

    def append(self, name, code):
        with (self.root / name).open("a") as file:
            file.write(f"\n\n{code}")

    def insert_before(self, name, pattern, code):
        """Inserts code where a regular expression first matches. In it, `^` is the start of any line."""
        text = (self.root / name).read_text()
        match = re.search(pattern, text, re.MULTILINE)
        assert match, f"{name} has no {pattern}"
        (self.root / name).write_text(text[: match.start()] + code + text[match.start() :])

    def build(self, *results):
        """`Project.build` with the edited code, in one new process. Returns the stages that ran.

        It is much cheaper than Snakemake, which starts a process for each job, but it doesn't read the rules.
        """
        script = (
            "import sys\n"
            f"sys.path[:0] = [{str(self.root)!r}, {str(ROOT)!r}]\n"
            "from pathlib import Path\n"
            "from tests.projects import Project\n"
            "print('\\ncomputed:', *Project(Path.cwd()).build(*sys.argv[1:]).computed)\n"
        )
        command = [sys.executable, "-P", "-c", script, *results]
        done = subprocess.run(command, cwd=self.project.folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        self.project.output, _, computed = done.stdout.rpartition("\ncomputed:")
        return set(computed.split())
