"""The site, opened from its folder in Chromium with the network blocked."""

import json
import math
import re
import shutil
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import nbformat
import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect
from pytest import approx

from course_lib import views
from course_lib.cli.colab_source import Source
from course_lib.errors import InputError
from course_lib.views import charts
from course_lib.views.canvas import as_json
from course_lib.views.chart import Mark
from course_lib.views.to_plotly import to_plotly
from tests.conftest import ROOT
from tests.site_pages import LAPTOP, PHONE, SCROLLING, offline_page, settle
from tests.test_browser import drawn_bars
from tools import recording, refresh
from tools.from_plotly import from_plotly
from tools.site.building import build

# Text outside code and outputs, and whatever sticks out of the page without a scroll bar.
PROSE = """() => {
    const copy = document.querySelector("article, #search-results").cloneNode(true);
    copy.querySelectorAll("pre, code, .output, .widget, script").forEach((part) => part.remove());
    return copy.textContent;
}"""
STICKING_OUT = """() => [...document.querySelectorAll("article *")].filter((part) => {
    const scrolls = (at) => at && at.tagName !== "ARTICLE"
        && (getComputedStyle(at).overflowX === "auto" || scrolls(at.parentElement));
    return part.getBoundingClientRect().right > innerWidth + 1 && !scrolls(part.parentElement);
}).map((part) => part.outerHTML.slice(0, 80))"""

# A scene is first drawn 760 pixels wide, where each of two charts alone would fit a phone.
CHARTS_FIT = """() => [...document.querySelectorAll(".course-scene")].every((scene) =>
    !scene.checkVisibility() || [...scene.querySelectorAll(".chart")].every((chart) =>
        chart.offsetWidth <= scene.parentElement.offsetWidth))"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "the site"
    build(ROOT, folder, Source("the.whl", b"a wheel"))
    return folder


@pytest.fixture
def page(browser):
    with offline_page(browser) as page:
        yield page


def test_every_notebook_has_its_page_and_its_download(site):
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        assert f'href="notebooks/{notebook.name}"' in (site / f"{notebook.stem}.html").read_text(
            "utf-8"
        )
        assert (site / "notebooks" / notebook.name).read_text("utf-8") == notebook.read_text(
            "utf-8"
        )


@pytest.mark.parametrize("name", ["00_start_here", "exercises/02_the_target"])
def test_a_page_offers_its_colab_edition(site, name):
    path = site / f"{name}.html"
    offers = BeautifulSoup(path.read_bytes(), "html.parser").select(".notebook-links a[download]")
    plain, edition, wheel = (path.parent / offer["href"] for offer in offers)
    cells = nbformat.read(edition, 4).cells
    assert "the.whl" in cells[0].source and wheel.read_bytes() == b"a wheel"
    assert [cell.id for cell in cells[1:]] == [cell.id for cell in nbformat.read(plain, 4).cells]


def test_no_link_is_broken(site):
    pages = {
        path.resolve(): BeautifulSoup(path.read_bytes(), "html.parser")
        for path in site.rglob("*.html")
    }
    anchors = {path: {tag["id"] for tag in soup.select("[id]")} for path, soup in pages.items()}
    for path, soup in pages.items():
        for tag in soup.select("[href], [src]"):
            link = urlsplit(tag.get("href") or tag.get("src") or "")
            if link.scheme:
                assert tag.name == "a" or link.scheme == "data", f"{path} loads {link.geturl()}"
                continue
            goal = (path.parent / url2pathname(link.path)).resolve() if link.path else path
            assert goal.is_file(), f"{path} links to {link.geturl()}"
            assert not link.fragment or unquote(link.fragment) in anchors[goal], (path, link)


@pytest.mark.browser
def test_every_page_reads_on_a_phone_and_on_a_laptop(site, page):
    for path in sorted(site.rglob("*.html")):
        page.goto("about:blank")  # or the last page would be laid out once more
        page.set_viewport_size(PHONE)
        page.goto(path.as_uri())
        assert not re.findall(
            r".{0,20}(?:\$|\\[a-zA-Z(\[*]|\^\{|\*\*).{0,20}", page.evaluate(PROSE)
        ), path
        assert page.locator(".widget").count() == page.locator(".widget .course-scene").count()
        page.wait_for_function(CHARTS_FIT)
        settle(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], path
        assert not page.evaluate(STICKING_OUT), path
        assert not [part for part in page.evaluate(SCROLLING) if not part["hasCue"]], path
        page.set_viewport_size(LAPTOP)
        settle(page)
        assert not [p for p in page.evaluate(SCROLLING) if p["isCode"] or not p["hasCue"]], path
        assert page.locator(".chart").count() == page.locator(".plot[tabindex='0']").count()
        page.wait_for_function(
            "[...document.querySelectorAll('.chart .values')].every((list) => list.textContent)"
        )


@pytest.mark.browser
@pytest.mark.parametrize("screen", [PHONE, LAPTOP])
def test_the_front_page_opens_on_the_slider_and_an_invitation(site, page, screen):
    page.set_viewport_size(screen)
    page.goto((site / "index.html").as_uri())
    widget, invitation = page.locator(".widget").first, page.get_by_text("Read the course here")
    slider = widget.get_by_role("slider", name="β")
    for part in (invitation, slider, widget.locator("svg").first):
        expect(part).to_be_in_viewport()
    before = drawn_bars(widget.locator(".chart").first, "π*")
    slider.press("Home")
    assert drawn_bars(widget.locator(".chart").first, "π*") != before
    text = page.locator("article").inner_text()
    assert text.index("Read the course here") < text.index("python start.py")
    invitation.click()
    assert page.url.endswith("00_start_here.html")


@pytest.mark.browser
def test_search_finds_a_chapter(site, page):
    page.goto(f"{(site / 'search.html').as_uri()}?q=Bradley")
    expect(page.locator("#search-results")).to_contain_text("When the reward is learned")


@pytest.mark.browser
def test_the_beta_slider_draws_the_formula(site, page, toy):
    page.goto((site / "02_the_target.html").as_uri())
    widget = page.locator(".widget.grid").first
    widget.locator("select").select_option("make 5")
    for _ in range(4):
        widget.locator("input[type=range]").press("ArrowLeft")
    expect(widget.locator(".caption")).to_contain_text("β = 0.25,")
    right = views.beta_slider(toy, prompt="make 5").canvas.scene["charts"][1]["marks"][1]["y"][0]
    before = toy.reference.logp(toy.encode(["make 5"], [["2 3"]])).sum().exp().item()
    after = before * math.exp(4) / (right * math.exp(4) + 1 - right)
    assert drawn_bars(widget.locator(".chart").first, "π*")["2 3"] == approx(after, rel=2e-3)


@pytest.mark.browser
@pytest.mark.parametrize(
    ("chapter", "name", "label", "control", "value"),
    [
        ("05_measuring_kl", "estimator_widget", "Samples", "samples", 10),
        ("03_when_the_reward_is_learned", "over_optimisation_widget", "β", "beta", 2**-2.5),
    ],
)
def test_a_lessons_widget_answers_its_slider(site, page, chapter, name, label, control, value):
    page.goto((site / f"{chapter}.html").as_uri())
    widget, twin = page.locator(".widget.grid").first, getattr(views, name)()
    expect(widget.locator(".caption")).to_have_text(twin.canvas.scene["caption"])
    widget.locator("label", has_text=label).locator("input[type=range]").press("ArrowLeft")
    twin.controls[control].value = value
    expect(widget.locator(".caption")).to_have_text(twin.canvas.scene["caption"])


@pytest.mark.browser
def test_a_training_widget_replays_and_says_so(site, page):
    page.goto((site / "00_start_here.html").as_uri())
    widget = page.locator(".widget.replay").last
    expect(page.locator(".widget-note").last).to_contain_text("replays a recorded run")
    widget.get_by_role("button", name="Replay").click()
    expect(widget.locator(".caption")).not_to_contain_text("Step 1,000 of")
    expect(widget.locator(".caption")).to_contain_text("Step 1,000 of")


def numbers_in(value):
    if isinstance(value, dict | list):
        return [
            n
            for item in (value.values() if isinstance(value, dict) else value)
            for n in numbers_in(item)
        ]
    return [value] if isinstance(value, int | float) else []


@pytest.mark.parametrize(
    ("chapter", "make"),
    [
        ("02_the_target", lambda toy: views.beta_slider(toy, prompt="make 7")),
        ("03_when_the_reward_is_learned", lambda _: views.over_optimisation_widget()),
        ("05_measuring_kl", lambda _: views.estimator_widget()),
        ("07_grpo", lambda _: views.grpo_widget()),
    ],
)
def test_the_recorded_numbers_are_the_librarys(toy, chapter, make):
    stored = recording.read_recordings(ROOT / f"notebooks/{chapter}.ipynb").values()
    (grid,), view = [found for found in stored if found["kind"] == "grid"], make(toy)
    for place in range(0, len(grid["scenes"]), len(grid["scenes"]) // 7 + 1):
        rest = place
        for shown, control in reversed(
            list(zip(grid["controls"], view.controls.values(), strict=True))
        ):
            rest, index = divmod(rest, len(shown["options"]))
            control.value = dict(recording.options_of(control))[shown["options"][index]]
        scene = recording.unpacked(grid, grid["scenes"][place])
        assert numbers_in(scene) == approx(numbers_in(view.canvas.scene), rel=5e-3, abs=1e-4)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_curve_looks_the_same_in_each_chart_of_a_widget(path):
    for recorded in recording.read_recordings(path).values():
        charts = recording.unpacked(recorded, recorded["scenes"][-1])["charts"]
        looks = {
            (mark["name"], mark["kind"], mark["colour"])
            for chart in charts
            for mark in chart["marks"]
            if mark["name"] and mark["kind"] in ("line", "dashes")
        }
        assert len(looks) == len({name for name, *_ in looks}), sorted(looks)


def test_a_learners_copy_builds_and_keeps_their_answers_private(tmp_path):
    (tmp_path / "README.md").write_text("# Title")
    new = nbformat.v4
    live = new.new_output("display_data", {recording.WIDGET: {"model_id": "gone"}})
    for folder, code in (
        ("notebooks", "slider()"),
        ("solutions", "pass"),
        ("exercises", "my_secret"),
    ):
        cells = [new.new_markdown_cell("# One"), new.new_code_cell(code, outputs=[live])]
        (tmp_path / folder).mkdir()
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(
            new.new_notebook(cells=cells, metadata=metadata), tmp_path / folder / "one.ipynb"
        )
    build(tmp_path, tmp_path / "site")
    assert "Run the notebook to see" in (tmp_path / "site/one.html").read_text("utf-8")
    assert not any(b"my_secret" in path.read_bytes() for path in tmp_path.glob("site/**/*.*"))


@pytest.fixture(scope="module")
def earlier_build(tmp_path_factory):
    root = tmp_path_factory.mktemp("one page")
    (root / "README.md").write_text("# First\n\nA $x^2$.\n")
    build(root, root / "site")
    return root / "site"


def test_a_new_build_replaces_the_last_whole(tmp_path, earlier_build):
    shutil.copytree(earlier_build, tmp_path / "site")
    (tmp_path / "site/stale.html").touch()
    (tmp_path / "README.md").write_text("# Second")
    build(tmp_path, tmp_path / "site")
    assert "Second" in (tmp_path / "site/index.html").read_text("utf-8")
    assert not (tmp_path / "site/stale.html").exists()
    assert {path.name for path in tmp_path.iterdir()} == {"README.md", "site"}


def test_a_folder_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(InputError, match="Move it first"):
        build(ROOT, tmp_path)
    assert (tmp_path / "mine.txt").exists()


@pytest.mark.parametrize(
    "flaw",
    [
        "[gone](docs/gone.md)",
        "[gone](#nowhere)",
        r"$\nosuchcommand$",
        r"$\begin{unknown} a & b \end{unknown}$",
    ],
)
def test_a_broken_link_or_formula_stops_the_build(tmp_path, earlier_build, flaw):
    shutil.copytree(earlier_build, tmp_path / "site")
    (tmp_path / "README.md").write_text(f"# Title\n\n{flaw}\n")
    with pytest.raises(InputError):
        build(tmp_path, tmp_path / "site")
    assert "<math" in (tmp_path / "site/index.html").read_text("utf-8")


def test_refreshing_records_every_figure_and_widget_and_numbers_the_cells_from_one(tmp_path):
    code = """from course_lib import views, worlds
display(views.bar_figure("Bars", ["a", "b"], {"count": [12345, 0.25]}))
display(views.beta_slider(worlds.toy_world()))
views.line_figure("Line", [1, 2], {"up": [3, 4]}, x_label="x", y_label="y")"""
    path = tmp_path / "one.ipynb"
    cell = nbformat.v4.new_code_cell(code, id="cell")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), path)
    notebook, by_canvas = refresh.execute(path)
    assert [cell.execution_count for cell in notebook.cells] == [1]
    found = refresh.by_picture(notebook, by_canvas)
    assert list(found) == list(recording.pictures_of(notebook.cells[0]))
    assert [one["kind"] for one in found.values()] == ["still", "grid", "still"]
    (bars,) = recording.unpacked(found["cell"], found["cell"]["scenes"][0])["charts"]
    assert bars["marks"][0]["x"] == [12345, 0.25]


@pytest.mark.parametrize(
    "chart",
    [
        charts.bars("<b>$1 & $2</b>", ["<eos>", "b"], {"a < b": [0.5, -0.25]}),
        charts.lines("Log", {"a": ([1, 10], [1, math.nan]), "b": ([1], [2])}, "x", "y", True, True),
        charts.plane(
            "Plane",
            ([0, 1], [0, 1]),
            [Mark(kind, [1], [0], "red", kind, 9, ["<&>"]) for kind in ("points", "rings", "text")],
        ),
    ],
)
def test_a_figure_gives_back_the_chart_that_it_was_made_from(chart):
    assert as_json(from_plotly(json.loads(to_plotly(chart).to_json()))) == as_json(chart)


@pytest.mark.browser
def test_folded_code_says_that_it_scrolls_once_it_is_opened(site, page):
    page.set_viewport_size(PHONE)
    page.goto((site / "exercises/15_write_a_trainer.html").as_uri())
    settle(page)
    before = page.evaluate(SCROLLING)
    page.get_by_text("The calls that you need from transformers").click()
    settle(page)
    after = page.evaluate(SCROLLING)
    assert len(after) > len(before) and all(part["hasCue"] for part in after)
