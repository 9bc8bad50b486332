"""Importing the library changes nothing outside it."""

import json
import subprocess
import sys

import plotly.io as pio
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from course_lib.views import bar_figure
from tests.conftest import ROOT

# plotly's default under a kernel that it does not know, and the one that embeds its JavaScript.
EMBEDDING = "plotly_mimetype+notebook"


def test_importing_every_module_changes_no_global_state(tmp_path, monkeypatch):
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): str(path)
        for path in sorted(ROOT.glob("course_lib/**/*.py"))
        if path.name != "__main__.py"
    }
    untidy = tmp_path / "untidy.py"  # shows that a change would be seen
    untidy.write_text("import os, torch\nos.environ['A'] = 'b'\ntorch.rand(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PLOTLY_RENDERER", EMBEDDING)
    ran = subprocess.run(
        [sys.executable, "-m", "tests.import_state"],
        input=json.dumps(modules | {"untidy": str(untidy)}),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == {"untidy": ["environment", "torch's random stream"]}


def test_a_run_on_the_toy_does_not_wait_for_torchs_compiler_to_be_imported():
    code = (
        "import sys; from course_lib import routes, training, worlds\n"
        "training.Run(routes.RLOO(), worlds.toy_world(), steps=2).train()\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("default", "kind"), [(EMBEDDING, "application/vnd.plotly.v1+json"), ("colab", "text/html")]
)
def test_a_figure_is_shown_without_plotlys_javascript(monkeypatch, default, kind):
    monkeypatch.setattr(pio.renderers, "default", default)
    figure, shell = bar_figure("Title", ["a"], {"one": [1.0]}), InteractiveShell.instance()
    try:
        with capture_output() as captured:
            shell.display_formatter.format(figure.update_layout(height=300))
            figure.show()
    finally:
        InteractiveShell.clear_instance()
    assert [list(shown.data) for shown in captured.outputs] == [[kind]] * 2
    assert all(len(str(shown.data)) < 20_000 for shown in captured.outputs)
    assert pio.renderers.default == default
