"""Build the site: `python -m tools.site [FOLDER]`, which `python start.py site` runs."""

import argparse
import sys
from pathlib import Path

from course_lib.cli.colab_source import given_source, known_source
from course_lib.errors import InputError
from tools import ROOT
from tools.site.building import build


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python start.py site", description="Build the course as static web pages."
    )
    parser.add_argument(
        "folder", nargs="?", type=Path, default=ROOT / "site", help="where to (default: site/)"
    )
    parser.add_argument(
        "--source",
        metavar="URL_OR_WHEEL",
        help="what the Colab editions install the course from (default: the clone's remote)",
    )
    arguments = parser.parse_args()
    folder, given = arguments.folder.resolve(), arguments.source
    try:
        source = known_source(ROOT) if given is None else given_source(given)
        build(ROOT, folder, source)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    if source is None:
        print("It has no Colab editions, since this copy has no web address. --source adds them.")
    print(f"Open {(folder / 'index.html').as_uri()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
