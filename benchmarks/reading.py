"""How reading grows with a file's size, beside the baseline of parsing it and keeping the rows."""

import csv
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from course_lib.cli.output import print_table
from course_lib.data import read_preferences
from course_lib.worlds import read_table

WORDS = [f"word{i}" for i in range(5000)]


def text(draw: random.Random, most: int) -> str:
    return " ".join(draw.choices(WORDS, k=draw.randint(3, most)))


def table(rows: int, draw: random.Random) -> str:
    lines = (f"p{i // 100},{text(draw, 8)},0.01,{draw.random():.4f}\n" for i in range(rows))
    return "prompt,response,probability,reward\n" + "".join(lines)


def pairs(rows: int, draw: random.Random) -> str:
    fields = ("prompt", "chosen", "rejected")
    return "".join(
        json.dumps({name: text(draw, 40) for name in fields}) + "\n" for _ in range(rows)
    )


def parse(path: Path) -> object:
    lines = path.read_text(encoding="utf-8").splitlines()
    return list(csv.reader(lines) if path.suffix == ".csv" else map(json.loads, lines))


def seconds(read: Callable[[Path], object], path: Path) -> float:
    started = time.perf_counter()
    read(path)
    return round(time.perf_counter() - started, 2)


def main() -> None:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name, make, read in (
            ("table.csv", table, read_table),
            ("pairs.jsonl", pairs, read_preferences),
        ):
            for rows in (20_000, 200_000):
                path = Path(folder, name)
                path.write_text(make(rows, random.Random(0)), encoding="utf-8")
                figures = seconds(read, path), seconds(parse, path)
                results.append([name, rows, round(path.stat().st_size / 1e6), *figures])
    print_table("With 5,000 words:", ["file", "rows", "MB", "seconds", "parsing alone"], results)


if __name__ == "__main__":
    main()
