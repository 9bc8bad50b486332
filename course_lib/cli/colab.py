"""`course colab`"""

from argparse import Namespace

from course_lib.cli.colab_edition import editions
from course_lib.cli.colab_source import given_source, known_source
from course_lib.cli.init import MATERIAL, material, write_files
from course_lib.cli.output import print_json, printable
from course_lib.errors import InputError


def run(arguments: Namespace) -> int:
    folder, given = arguments.folder, arguments.source
    source = known_source(MATERIAL) if given is None else given_source(given)
    if source is None:
        raise InputError(
            "Colab needs somewhere to install the course from, and this copy has no web address. "
            "Give --source: the repository's address, or a wheel, which `pip wheel --no-deps .` "
            "makes in a clone."
        )
    notebooks = ((name, text.decode()) for name, text in material() if name.endswith(".ipynb"))
    written, kept = write_files(folder, editions(notebooks, source))
    if arguments.json:
        print_json(
            {"folder": str(folder), "source": source.for_pip, "written": written, "kept": kept}
        )
        return 0
    lines = [f"Wrote {len(written)} files to {folder}."]
    if kept:
        lines.append(f"Left {len(kept)} that were there as they are.")
    lines.append(f"The notebooks that were written install the course from {source.for_pip}")
    lines.append("On Colab, open one with File, Upload notebook.")
    if source.wheel:
        lines.append("Then upload that wheel in the Files pane, before you run the first cell.")
    print(printable("\n".join(lines)))
    return 0
