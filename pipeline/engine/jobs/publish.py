"""The program that the rules in `rules/publish.smk` run."""

import argparse
import os
import sys
from pathlib import Path

from pipeline.errors import UserError
from pipeline.machine import DISK_FULL, is_disk_full
from pipeline.store.atomic import read_json
from pipeline.store.history import remember
from pipeline.store.jobs import STORE
from pipeline.store.publishing import Publication, Publisher
from pipeline.store.user_files import restore_added_files


def main() -> None:
    parser = argparse.ArgumentParser(description="Puts a result of the store under results/.")
    parser.add_argument("request", type=Path)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--invocation", type=Path, required=True)
    parser.add_argument("--set-aside", action="store_true", help="only save the user's edits and own files")
    parser.add_argument("--file", type=Path, help="only this file")
    arguments = parser.parse_args()
    request = read_json(arguments.request)
    publication = Publication.from_values(request["publication"])
    folders = list(map(Path, request["folders"]))
    publisher = Publisher(publication, STORE)
    if arguments.set_aside:
        publisher.protect_user_files(folders)
    elif arguments.file:
        publisher.publish_file(arguments.file)
    else:
        os.utime(arguments.request)  # Planning may have dated it in the future, and the outputs must be newer.
        publisher.publish()
        if folders:
            restore_added_files(STORE, STORE.parent / publication.folder)
        remember(STORE, read_json(arguments.invocation), request["slots"])
    arguments.log.write_text("".join(f"{part.entry}\n" for part in publication.parts), encoding="utf-8")


if __name__ == "__main__":
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"[publish] Error: {DISK_FULL if is_disk_full(error) else error}")
