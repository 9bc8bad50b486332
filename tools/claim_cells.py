"""The cells that check a chapter's text. They are folded away, so that they spoil no question."""

from nbformat import NotebookNode

TAG = "claims"
FOLDED = {"jupyter": {"source_hidden": True}}


def is_claims(cell: NotebookNode) -> bool:
    return TAG in cell.metadata.get("tags", ())
