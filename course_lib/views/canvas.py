"""How every widget draws: ipywidgets controls above an SVG canvas.

Redrawing with plotly is too slow to follow a slider; docs/measurements.md has the figures.
"""

import contextlib
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import traitlets
from IPython.display import display, update_display

from course_lib.views import host
from course_lib.views.chart import Scene
from course_lib.views.controls import describe, with_readout
from course_lib.views.snapshot import snapshot

if host.HAS_ANYWIDGET:
    from anywidget import AnyWidget
else:  # then it only holds the scene
    from ipywidgets import DOMWidget as AnyWidget  # type: ignore[no-redef]

SCRIPT = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
STYLE = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")


class Canvas(AnyWidget):
    _esm = SCRIPT
    _css = STYLE
    scene = traitlets.Dict().tag(sync=True)
    snapshot_class = traitlets.Unicode().tag(sync=True)


class Explorer(widgets.VBox):
    """Shows `scene(**values of the controls)`, and again whenever a control changes.

    A saved notebook does not keep a widget. So a snapshot of the scene is shown below it, and kept
    up to date, and the widget hides that for as long as it is alive.
    """

    def __init__(
        self,
        scene: Callable[..., Scene],
        buttons: Sequence[widgets.Button] = (),
        schedule: Callable[[Callable[[], None]], object] = lambda redraw: redraw(),
        **controls: widgets.ValueWidget,
    ) -> None:
        self.scene_at, self.controls = scene, controls
        self.canvas = Canvas(snapshot_class=f"snapshot-{uuid.uuid4().hex}")
        self.trains = self._has_snapshot = False
        parts = [*map(with_readout, controls.values()), *buttons]
        bar = widgets.Box(parts, layout={"flex_flow": "row wrap"})
        super().__init__([bar, self.canvas])
        self.redraw()
        for control in controls.values():
            control.observe(lambda _: schedule(self.redraw), "value")

    def redraw(self) -> None:
        with self.showing_errors():
            self._shown = self.scene_at(**{name: c.value for name, c in self.controls.items()})
            self.canvas.scene = as_json(self._shown)
            if self._has_snapshot:
                update_display(self._snapshot(), raw=True, display_id=self.canvas.snapshot_class)

    def _ipython_display_(self) -> None:
        """IPython calls this to show the widget."""
        if not host.is_live():
            self._show_still()
            return
        if hasattr(super(), "_ipython_display_"):  # ipywidgets 7
            super()._ipython_display_()
        else:
            display(self._repr_mimebundle_(), raw=True)
        display(self._snapshot(), raw=True, display_id=self.canvas.snapshot_class)
        self._has_snapshot = True

    def _snapshot(self) -> dict[str, str]:
        settings = "; ".join(map(describe, self.controls.values()))
        picture = snapshot(self._shown, settings, self.canvas.snapshot_class)
        return {"text/html": picture, "text/plain": self._shown.caption}

    def _show_still(self) -> None:
        from course_lib.views.to_plotly import to_plotly

        display(*map(to_plotly, self._shown.charts))
        print(self._shown.caption)
        if self.controls and not self.trains:
            name, control = next(iter(self.controls.items()))
            print(
                "This is a still picture. For another setting, keep the widget as `w`, set "
                f"`w.controls[{name!r}].value = {control.value!r}`, and show `w` again. Its "
                f"controls: {', '.join(self.controls)}."
            )

    @contextlib.contextmanager
    def showing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Jupyter sends a callback's traceback to a log that nobody has open.
            self.canvas.scene = {"error": f"{type(error).__name__}: {error}"}
            raise

    def __repr__(self) -> str:
        return "<a widget: run this cell to use it>"


def as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null, which the canvas leaves out."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
    return value
