import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

from tests.conftest import ROOT


def run_python(code):
    command = [sys.executable, "-X", "utf8", "-c", code]
    return subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")


def test_the_import_rules_hold():
    ran = run_python("from importlinter.cli import lint_imports_command as lint; lint()")
    assert ran.returncode == 0 and "0 broken" in ran.stdout, ran.stdout + ran.stderr


def names_of_model_libraries(source):
    """Strings that could be handed to `import_module` or the like, which import-linter misses."""
    libraries = r"(transformers|huggingface_hub|tokenizers|safetensors)(\.[\w.]*)?"
    return [
        text.value
        for call in ast.walk(ast.parse(source))
        if isinstance(call, ast.Call) and re.search("import|run_module", ast.unparse(call.func))
        for text in ast.walk(call)
        if isinstance(text, ast.Constant) and re.fullmatch(libraries, str(text.value))
    ]


def test_only_models_import_a_model_library_by_its_name():
    assert names_of_model_libraries("import_module(f'transformers.{x}'); __import__('tokenizers')")
    for path in set(ROOT.glob("course_lib/**/*.py")) - set(ROOT.glob("course_lib/models/**/*.py")):
        assert not names_of_model_libraries(path.read_text(encoding="utf-8")), path


def test_the_linter_skips_the_learners_folder_and_no_source():
    command = [sys.executable, "-m", "ruff", "check", "--show-files", "."]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=True)
    linted = set(map(Path, listed.stdout.splitlines()))
    assert set(ROOT.glob("course_lib/**/*.py")) <= linted
    assert not linted & set(ROOT.glob("exercises/*"))


def test_racing_on_the_toy_loads_no_model_library_and_no_jupyter():
    ran = run_python(
        "import sys; from course_lib.cli.main import main\n"
        "assert main(['race', '--route', 'rloo', '--steps', '2']) == 0\n"
        "assert not {'transformers', 'plotly', 'IPython', 'ipywidgets'} & set(sys.modules)"
    )
    assert ran.returncode == 0, ran.stderr


def test_the_documented_names_are_exactly_the_public_ones():
    page = (ROOT / "docs/library.md").read_text(encoding="utf-8")
    sections = re.findall(r"^## (course_lib\.\w+)\n(.*?)(?=^## |\Z)", page, re.M | re.S)
    assert len(sections) == 12
    for module, text in sections:
        first_cells = " ".join(re.findall(r"^\| (`.*?) \|", text, re.M))
        documented = re.findall(r"`(\w+)`", first_cells)
        assert sorted(documented) == sorted(importlib.import_module(module).__all__)
