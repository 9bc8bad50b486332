"""`course audit` with its regimes and configs, and audits side by side."""

import json
import math
import sys
from dataclasses import replace
from html import escape

import pytest
from pytest import approx

from course_lib.audit import audit_loss
from course_lib.audit.comparison import distinct, labelled, side_by_side
from course_lib.audit.config_report import ConfigReport, Improvement
from course_lib.cli import audit_plan
from course_lib.cli.main import build_parser
from course_lib.errors import InputError
from course_lib.exact import Target
from course_lib.views import audit_report, compare_audits
from course_lib.views.scenes.audit import audit_scene, comparison_scene
from course_lib.worlds import read_table
from tests.small_worlds import world_of

LOSSES = """
import warnings
from torch.nn.functional import logsigmoid
print("loading")

def rloo(logp, ref_logp, mask, reward, beta, strength=1):
    shaped = reward - strength * beta * ((logp.detach() - ref_logp) * mask).sum(-1)
    return -((shaped - shaped.mean(-1, keepdim=True)) * (logp * mask).sum(-1)).mean()

def halved(logp, ref_logp, mask, reward, beta):
    return rloo(logp, ref_logp, mask, reward, beta, 0.5)

def noisy(logp, ref_logp, mask, reward, beta):
    print("called")
    warnings.warn("deprecated")
    return rloo(logp, ref_logp, mask, reward, beta)

def dpo(chosen_logp, rejected_logp, ref_chosen_logp, ref_rejected_logp, beta):
    margin = (chosen_logp - ref_chosen_logp - rejected_logp + ref_rejected_logp).sum(-1)
    return -logsigmoid(beta * margin).mean()

def broken(logp):
    return 1 / 0
"""
QUICK = "--task pencil.csv --steps 0 --effort 0.05"
NAMES = {}
exec(LOSSES.replace('print("loading")', ""), NAMES)


def success_at(beta):
    """π*'s reward on the pencil task, whose two responses start equally likely."""
    return 1 / (1 + math.exp(-1 / beta))


@pytest.fixture
def audit(course, tmp_path):
    (tmp_path / "m.py").write_text(LOSSES)
    (tmp_path / "c.yaml").write_text("beta: 2\nnum_generations: 4\noutput_dir: out\n")
    return lambda line: course(f"audit {line}")


def strict_json(result):
    status, out, err = result
    assert status == 0, err
    return json.loads(out, parse_constant=pytest.fail)


def sources(line):
    found = build_parser().parse_args(["audit", *line.split()])
    return found, [(s.name, s.library, s.trainer) for s in found.sources]


def test_losses_and_configs_keep_their_order_and_each_trainer_finds_its_config():
    found, order = sources("--trl a f:x --beta 1 g:y --verl v --trl b --trainer dpo h:z --lag 2")
    assert [name for name, _, _ in order] == ["a", "f:x", "g:y", "v", "b", "h:z"]
    assert (order[0], order[3], order[4]) == (
        ("a", "trl", None),
        ("v", "verl", None),
        ("b", "trl", "dpo"),
    )
    assert (found.beta, found.lag, found.updates, found.trainer) == (1, 2, None, None)
    assert sources("--trainer rloo --trl a --trl b")[0].trainer == "rloo"
    assert sources("--json -- -odd.py:f")[1] == [("-odd.py:f", None, None)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Name a loss"),
        ("m.py:rloo m.py:absent", "has no function 'absent'"),
        ("m.py:rloo m.py:broken", "m.py:broken: broken raised ZeroDivisionError"),
        ("m.py:rloo --trl absent.yaml", "absent.yaml: cannot be read"),
        ("m.py:rloo --verl absent.yaml", "absent.yaml: cannot be read"),
        ("m.py:rloo --trainer dpo", "needs a --trl"),
        ("--trl c.yaml --trainer dpo --trainer rloo", "give one --trainer"),
        ("--trl c.yaml m.py:rloo --trainer rloo", "give one --trainer"),
        ("m.py:rloo m.py:halved --online", "online is for a pair loss"),
        ("m.py:rloo --updates 0", "updates"),
        ("m.py:rloo --beta -1", "beta"),
        ("m.py:rloo --updatse 2", "unrecognized arguments: --updatse"),
        ("m.py:rloo --save pencil.csv", "already exists"),
        ("m.py:rloo --save end.txt", "end it in .csv"),
        ("m.py:rloo --save m.py/end.csv", "is a file, not a folder"),
        ("m.py:rloo m.py:halved --save end.csv", "one loss or config"),
        ("m.py:rloo m.py:halved --figure end.png", "end it in .html"),
    ],
)
def test_bad_input_is_refused_before_any_audit(audit, monkeypatch, line, message):
    monkeypatch.setattr(audit_plan.PlannedAudit, "run", lambda _: pytest.fail("It was audited."))
    status, out, err = audit(f"--task pencil.csv {line}")
    assert (status, out) == (2, "") and message in err


def test_every_flag_reaches_the_regime_and_the_json_stands_alone(audit):
    flags = "--updates 2 --minibatches 3 --lag 1 --temperature 0.9 --steps 4 --learning-rate 0.01"
    result = audit(f"m.py:noisy --task pencil.csv --effort 0.05 {flags} --json")
    report = strict_json(result)
    assert "called" in result[2] and "deprecated" in result[2]
    assert "1 batch ago at temperature 0.9" in report["regime"].pop("description")
    counts = {"updates": 2, "minibatches": 3, "lag": 1, "steps": 4}
    assert report["regime"] == counts | {"temperature": 0.9, "learning_rate": 0.01, "pairs": None}
    assert report["method"] == "simulated" and report["run"] and report["config"] is None


def test_with_no_kl_the_prompt_weights_are_at_the_top_of_the_json(audit):
    report = strict_json(audit("m.py:rloo --task pencil.csv --beta 0 --steps 5 --json"))
    # A mean baseline only scales the gradient of the success rate, so all prompts count alike.
    assert report["prompt_weight"] == [
        {"success": approx(tenths / 10), "weight": approx(1, abs=0.02)} for tenths in range(1, 10)
    ]


def test_the_saved_end_point_is_a_task_table(audit, tmp_path):
    assert audit(f"m.py:halved {QUICK} --beta 2 --save end.csv")[0] == 0
    saved = Target(read_table(tmp_path / "end.csv"), math.inf)
    assert saved.reward.item() == approx(success_at(1), abs=1e-3)


def test_online_is_for_the_pair_losses_in_a_comparison(audit):
    result = strict_json(audit(f"m.py:dpo m.py:rloo {QUICK} --online --json"))
    assert list(result) == ["task", "audits"]
    assert [(each["label"], each["regime"]["pairs"]) for each in result["audits"]] == [
        ("m.py:dpo", "online"),
        ("m.py:rloo", None),
    ]


def test_a_config_keeps_its_values_unless_a_flag_is_given(audit):
    pytest.importorskip("trl")
    for flags, beta in (("", 2), ("--beta 1", 1)):
        report = strict_json(audit(f"--trl c.yaml --trainer rloo {QUICK} {flags} --json"))
        assert (report["beta"], report["group"], report["config"]["trainer"]) == (beta, 4, "RLOO")
        assert report["reward"] == approx(success_at(beta), abs=1e-3)
        assert "output_dir" in report["config"]["unmodelled"]


def test_a_comparison_fits_80_columns_and_has_a_page(audit, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    (tmp_path / "[red].py").write_text(LOSSES)
    status, out, _ = audit(f"m.py:rloo [red].py:halved m.py:rloo m.py:dpo {QUICK} --figure c.html")
    assert status == 0 and max(map(len, out.splitlines())) <= 80
    first, second = (" ".join(t.split()) for t in out.split("Side by side:")[1].split("Continued:"))
    assert "m.py:rloo [red].py:halved m.py:rloo #2" in first and "m.py:dpo" in second
    assert "verdict target other-beta target" in first
    assert "reward {0:.3g} {1:.3g} {0:.3g}".format(success_at(0.5), success_at(0.25)) in first
    assert "Full report: m.py:dpo" in (tmp_path / "c.html").read_text(encoding="utf-8")


def test_a_terminal_gets_a_progress_bar(audit, monkeypatch):
    assert "%|" not in audit(f"m.py:rloo {QUICK}")[2]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "%|" in audit(f"m.py:rloo {QUICK}")[2]


@pytest.fixture(scope="module")
def reports():
    world = world_of({"</script><u>p": {"<i>a": (1, 0), "b": (1, 1)}})
    settings = {
        "exact": {"beta": 1, "steps": 0},
        "stale": {"beta": 2, "steps": 10, "lag": 2},
        "no KL": {"beta": 0, "steps": 10},
    }
    return {
        label: audit_loss(NAMES["rloo"], world, effort=0.05, **given)
        for label, given in settings.items()
    }


def test_each_report_is_drawn_with_its_own_target_and_error_bars_if_simulated(reports):
    plane, weights = comparison_scene(reports).charts
    targets = {y for mark in plane.marks if mark.kind == "rings" for y in mark.y}
    assert sorted(targets) == approx([success_at(2), success_at(1), 1])
    ends = {mark.name: mark for mark in plane.marks if mark.name in reports}
    assert [end.y[0] for end in ends.values()] == [report.end.reward for report in reports.values()]
    with_bars = {mark.colour for mark in plane.marks if "+1 standard error" in mark.text}
    assert ends["stale"].colour in with_bars and ends["exact"].colour not in with_bars
    assert [mark.name for mark in weights.marks] == ["no KL"]
    assert audit_scene(reports["no KL"]).charts[1].marks[0].y == weights.marks[0].y
    assert side_by_side(list(reports.values()))["nats from π*"][2] == "–"
    no_fit = replace(reports["exact"], effective_beta=math.nan)
    assert side_by_side([reports["exact"], no_fit])["effective β"] == ["1", "–"]


def test_a_page_says_all_that_the_text_does_and_a_users_text_stays_text(reports):
    report = replace(reports["stale"], loss="<u>name", notes=("<i>a note",))
    for page in (audit_report.audit_page(report), audit_report.comparison_page({"<u>": report})):
        assert page.count("</script>") == 1 and "<u>" not in page and "<i>a" not in page
        assert "2 batches ago" in page and "Method: simulated" in page and "a note" in page


def test_a_configs_advice_and_its_keys_are_shown_as_text(reports):
    helps = Improvement({"scale": "<u>none"}, "It is nearer.")
    config = ConfigReport(
        "TRL", "1", "GRPO", {}, {"<u>key": "No optimiser."}, (), {}, "RLOO", helps
    )
    report = replace(reports["exact"], config=config)
    page = audit_report.audit_page(report)
    assert "<u>" not in page and all(escape(line) in page for line in config.sentences())
    rows = side_by_side([report, replace(report, config=replace(config, change={"beta": 1}))])
    assert rows["to aim it at π*"] == ["another trainer; see its report", "beta: 1"]
    assert rows["what helps"][0] == 'scale: "<u>none"'


def test_only_audits_of_one_task_are_compared(reports):
    assert list(labelled(list(reports.values()))) == ["rloo", "rloo #2", "rloo #3"]
    assert distinct(["a #2", "a", "a"]) == ["a #2", "a", "a #3"]
    exact = reports["exact"]
    other = replace(exact, world=world_of({"</script><u>p": {"<i>a": (1, 0), "b": (1, 2)}}))
    with pytest.raises(InputError, match="different tasks"):
        compare_audits([exact, other])
    for wrong in ([], exact, [NAMES["rloo"]]):
        with pytest.raises(InputError, match="Pass a list"):
            compare_audits(wrong)


def test_no_table_of_fits_is_printed_where_no_beta_fits(audit, monkeypatch):
    assert "fits best" in audit(f"m.py:halved {QUICK}")[1]
    unknown = {"effective_beta": math.nan, "effective_beta_by_prompt": {"x": math.nan}}
    monkeypatch.setattr(
        audit_plan,
        "audit_loss",
        lambda *given, **named: replace(audit_loss(*given, **named), **unknown),
    )
    status, out, _ = audit(f"m.py:halved {QUICK}")
    assert status == 0 and "other-beta" in out and "fits best" not in out and "nan" not in out


def test_of_many_prompts_only_the_extreme_fits_are_printed(audit, monkeypatch):
    many = {f"p{n}": 1.0 + n * 7 % 30 for n in range(30)} | {"tied": math.nan}
    monkeypatch.setattr(
        audit_plan,
        "audit_loss",
        lambda *given, **named: replace(audit_loss(*given, **named), effective_beta_by_prompt=many),
    )
    table = audit(f"m.py:halved {QUICK}")[1].partition("fits best")[2]
    rows = [line.split() for line in table.splitlines()]
    shown = [float(row[1]) for row in rows if row and row[0] in many]
    assert shown == [1, 2, 3, 4, 5, 26, 27, 28, 29, 30] and "of 30 prompts" in table
    in_json = json.loads(audit(f"m.py:halved {QUICK} --json")[1])["effective_beta_by_prompt"]
    assert in_json.keys() == many.keys()


def test_a_report_claims_no_training_or_groups_that_it_did_not_have(audit):
    assert "nothing was trained" in " ".join(audit(f"m.py:rloo --beta 0 {QUICK}")[1].split())
    assert "on pairs: target" in audit(f"m.py:dpo {QUICK}")[1]
