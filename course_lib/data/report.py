"""What became of a file's rows."""

from dataclasses import dataclass, field

from course_lib.errors import InputError, notify

SHOWN = 5  # row numbers for each reason
MAYBE_CODE = (
    "a space was put before its responses. If they continue code, read the file with "
    "as_written=True, or --as-written"
)


class Skip(Exception):
    """A row cannot be used, though the file is sound. The argument is the reason."""


@dataclass(repr=False)
class Report:
    """`skipped`, `cut` and `noted` each map a reason to the numbers of its rows."""

    source: str
    unit: str
    items: str
    rows: int
    skipped: dict[str, list[int]] = field(default_factory=dict)
    cut: dict[str, list[int]] = field(default_factory=dict)
    noted: dict[str, list[int]] = field(default_factory=dict)

    @property
    def kept(self) -> int:
        return self.rows - sum(map(len, self.skipped.values()))

    def announce(self) -> None:
        if not self.kept:
            raise InputError(str(self))
        if self.skipped or self.cut or MAYBE_CODE in self.noted:
            notify(str(self))

    def __repr__(self) -> str:
        kept, total = _count(self.kept, self.items), _count(self.rows, "rows")
        lines = [f"{self.source}: {kept} from {total}."]
        fates = {"skipped": self.skipped, "cut short": self.cut, "kept": self.noted}
        for fate, reasons in fates.items():
            for reason, rows in reasons.items():
                some = ", ".join(map(str, rows[:SHOWN])) + (", …" if len(rows) > SHOWN else "")
                unit = f"{self.unit}s" if len(rows) > 1 else self.unit
                lines.append(f"  {len(rows):,} {fate}: {reason} ({unit} {some})")
        return "\n".join(lines)


def _count(number: int, things: str) -> str:
    return f"{number:,} {things.removesuffix('s') if number == 1 else things}"
