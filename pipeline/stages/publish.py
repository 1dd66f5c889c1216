"""Links entries of the store to their paths under `results/`: `publish PUBLICATION.json LOG`."""

import sys
from pathlib import Path

from pipeline.errors import UserError
from pipeline.store.publishing import Publication, publish

if __name__ == "__main__":
    job, log = map(Path, sys.argv[1:])
    try:
        publication = Publication.read(job)
        publish(publication, job.parents[1])
        log.write_text("".join(f"published {part.entry}\n" for part in publication.parts), encoding="utf-8")
    except (UserError, OSError) as error:
        sys.exit(f"[publish] Error: {error}")
