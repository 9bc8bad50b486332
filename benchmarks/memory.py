"""Peak resident memory on large and skewed inputs, beside the first release's.

Each command runs in a fresh process, on an input that is made here at its full size and at a tenth
of it. The release needs 6 GB on the largest.
"""

import argparse
import csv
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from course_lib.cli.output import print_table  # noqa: E402
from tools.releases import check_out  # noqa: E402

RELEASE = "79924c2"
WORDS = [f"word{i}" for i in range(5000)]
LONG = " ".join(WORDS[:256])
FIELDS = ("prompt", "chosen", "rejected")
LOSS = """
def loss(logp, ref_logp, mask, reward, beta):
    shaped = reward - beta * ((logp.detach() - ref_logp) * mask).sum(-1)
    return -((shaped - shaped.mean(-1, keepdim=True)) * (logp * mask).sum(-1)).mean()
"""
# With no arguments after the command's name, it only imports the command.
CHILD = """
import importlib, sys
from course_lib.cli.main import main
importlib.import_module(f"course_lib.cli.{sys.argv[1]}")
status = main(sys.argv[1:]) if sys.argv[2:] else 0
if sys.platform == "win32":
    import psutil
    peak = psutil.Process().memory_info().peak_wset
else:
    import resource
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
print(peak, file=sys.stderr)
sys.exit(status)
"""


def write_table(path: Path, prompts: Iterable[list[str]]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write("prompt,response,probability,reward\n")
        for number, responses in enumerate(prompts):
            for place, response in enumerate(responses):
                file.write(f"question {number},{response},{1 / len(responses):.4g},{place % 2}\n")


def short(count: int) -> list[str]:
    return [f"answer{i}" for i in range(count)]


def two_each(path: Path, size: int) -> None:
    write_table(path, [short(2)] * size)


def long_and_wide(path: Path, size: int) -> None:
    write_table(path, [[*short(size - 1), LONG], *[short(2)] * (size - 1)])


def one_long(path: Path, size: int) -> None:
    write_table(path, [[*short(99), LONG], *[short(100)] * (size // 100 - 1)])


def one_wide(path: Path, size: int) -> None:
    write_table(path, [short(size), *[short(2)] * (size - 1)])


def one_node(path: Path, size: int) -> None:
    write_table(path, [short(size)])


def distinct_words(path: Path, size: int) -> None:
    rows = ([f"a{i} b{i} c{i}" for i in range(first, first + 100)] for first in range(0, size, 100))
    write_table(path, rows)


def pairs(count: int) -> Iterator[dict[str, str]]:
    draw = random.Random(0)
    for _ in range(count):
        yield {name: " ".join(draw.choices(WORDS, k=draw.randint(3, 40))) for name in FIELDS}


def json_lines(path: Path, size: int, first: dict[str, str] | None = None) -> None:
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8") as file:
        for number, pair in enumerate(pairs(size)):
            row = pair | first if first and number == 0 else pair
            file.write(json.dumps(row, ensure_ascii=False) + "\n")


def huge_record(path: Path, size: int) -> None:
    json_lines(path, 10, {"notes": "x" * size})


def json_array(path: Path, size: int) -> None:
    path.write_text(json.dumps(list(pairs(size))), encoding="utf-8")


def spreadsheet(path: Path, size: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, FIELDS)
        writer.writeheader()
        writer.writerows(pairs(size))


def parquet(path: Path, size: int) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(pairs(size))), path)


class Case(NamedTuple):
    file: str
    write: Callable[[Path, int], None]
    size: int
    command: str  # the file's name goes at its end


TARGET, RACE = "target --task", "race --steps 3 --task"
RACE_ON_LESS = "race --steps 3 --pairs 1000 --proposals 1000 --task"
WITH_EMOJI = partial(json_lines, first={"chosen": "Yes 🙂"})
CASES = {
    "long-row": Case("task.csv", long_and_wide, 440, TARGET),
    "long-row-race": Case("task.csv", long_and_wide, 440, RACE),
    "many-prompts": Case("task.csv", two_each, 1000, RACE),
    "many-prompts-dpo": Case("task.csv", two_each, 500, "race --steps 3 --route dpo --task"),
    "long-among-many": Case("task.csv", one_long, 100_000, TARGET),
    "wide-prompt": Case("task.csv", one_wide, 4000, TARGET),
    "wide-prompt-race": Case("task.csv", one_wide, 4000, RACE_ON_LESS),
    "wide-node-race": Case("task.csv", one_node, 5000, RACE),
    "vocabulary": Case("task.csv", distinct_words, 300_000, TARGET),
    "audit": Case("task.csv", one_wide, 780, "audit loss.py:loss --effort 0.01 --task"),
    "pairs": Case("pairs.jsonl", json_lines, 800_000, "read"),
    "pairs-gzip": Case("pairs.jsonl.gz", json_lines, 160_000, "read"),
    "pairs-array": Case("pairs.json", json_array, 160_000, "read"),
    "pairs-csv": Case("pairs.csv", spreadsheet, 160_000, "read"),
    "pairs-parquet": Case("pairs.parquet", parquet, 160_000, "read"),
    "pairs-emoji": Case("pairs.jsonl", WITH_EMOJI, 160_000, "read"),
    "pairs-printed": Case("pairs.jsonl", json_lines, 160_000, "read --json"),
    "huge-record": Case("pairs.jsonl", huge_record, 100_000_000, "read"),
}


def peak_megabytes(code: Path, folder: Path, *arguments: str) -> int:
    done = subprocess.run(
        [sys.executable, "-c", CHILD, *arguments],
        cwd=folder,
        env=dict(os.environ, PYTHONPATH=str(code)),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        check=False,
    )
    if done.returncode:
        sys.exit(f"course {' '.join(arguments)} failed:\n{done.stderr.decode(errors='replace')}")
    return round(int(done.stderr.split()[-1]) / 1e6)


def measure(name: str, release: Path, folder: Path, floor: Callable[..., int]) -> list[object]:
    case = CASES[name]
    peaks: dict[Path, list[int]] = {}  # of the import, a tenth, and the full size
    path, arguments = folder / case.file, [*case.command.split(), case.file]
    for size in (case.size // 10, case.size):
        # A child's peak starts at its parent's on Linux, so this process has to stay small.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(case.write, path, size).result()
        for code in (release, ROOT):
            peaks.setdefault(code, [floor(code, folder, arguments[0])])
            peaks[code].append(peak_megabytes(code, folder, *arguments))
    growth = [f"{(full - bare) / max(1, tenth - bare):.1f}" for bare, tenth, full in peaks.values()]
    fall = f"{peaks[release][-1] / peaks[ROOT][-1]:.1f}"
    kilobytes = round(path.stat().st_size / 1e3)
    return [name, kilobytes, *peaks[release], growth[0], *peaks[ROOT], growth[1], fall]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="(default: all)")
    names, floor, results = parser.parse_args().case or CASES, cache(peak_megabytes), []
    with tempfile.TemporaryDirectory() as scratch:
        folder, release = Path(scratch), Path(scratch, "release")
        check_out(RELEASE, release, "course_lib")
        (folder / "loss.py").write_text(LOSS, encoding="utf-8")
        for name in names:
            results.append(measure(name, release, folder, floor))
            print(*results[-1], file=sys.stderr)
    columns = ("import", "a tenth", "full", "growth")
    print_table(
        "Peak resident MB. Growth is from a tenth to the full size, above the import's peak.",
        ["case", "file, KB", *(f"release: {column}" for column in columns), *columns, "fall"],
        results,
    )


if __name__ == "__main__":
    main()
