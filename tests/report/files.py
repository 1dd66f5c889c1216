"""Reads a project's report and its tables."""

import csv


def page(project):
    return (project.results / "report.html").read_text(encoding="utf-8")


def rows(project, name):
    with (project.results / "tables" / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
