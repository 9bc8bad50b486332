"""The audit of a config, for any library."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from course_lib.audit import tools
from course_lib.audit.adapter import LossAdapter
from course_lib.audit.config_report import ConfigReport, as_yaml
from course_lib.audit.libraries.change import improvement, is_aimed, smallest_change
from course_lib.audit.libraries.config import Config, ConfigSource, read_config
from course_lib.audit.libraries.setup import Builder, Setup
from course_lib.audit.pipeline import audit_loss
from course_lib.audit.report import Audit
from course_lib.core import World
from course_lib.exact import Target
from course_lib.worlds.toy import TOY_PROMPTS

# With any of these imposed from outside, a change of config could not be confirmed.
STALE = {"updates": 1, "minibatches": 1, "lag": 0, "temperature": 1}
LOOK_ALIKE = (
    "At this β the toy's π* is nearly always right, so configs that differ can look alike. The "
    "hard task tells them apart: --task hard, or hard_world()."
)


def audit_config(
    build: Builder,
    config: ConfigSource,
    world: World | None,
    *,
    find_change: bool = True,
    **settings: Any,
) -> Audit:
    """`settings` are `audit_loss`'s, and override the config's unless they are None.

    So a setup's loss must use the `beta` that it is called with, and the group that it is given.
    """
    read = read_config(config)
    setup = build(read)
    given = {name: value for name, value in settings.items() if value is not None}
    audit = audit_loss(setup.loss, world, **setup.keywords(given))

    report, notes = setup.report, audit.notes
    own = STALE | setup.keywords({})
    if overrides := {name: value for name, value in given.items() if own.get(name, value) != value}:
        notice = f"In place of the config's values, the audit was given {as_yaml(overrides)}."
        report = replace(report, notices=(notice, *report.notices))
    if setup.resets:
        notes += (f"This leaves out {', '.join(setup.resets)}, which would move the end point.",)
    if tools.CHECK in audit.checks and "policy_mask" not in LossAdapter(setup.loss).takes:
        notes += (f"{audit.loss} takes no mask for a tool's tokens, so it saw them as its own.",)
    if _is_all_but_solved_toy(audit):
        notes += (LOOK_ALIKE,)
    misses = audit.verdict in ("other-beta", "elsewhere") or audit.beta == 0 or bool(setup.resets)
    is_fresh = all(given.get(name, fresh) == fresh for name, fresh in STALE.items())
    may_miss = misses or audit.verdict == "inconclusive"
    if find_change and may_miss and is_fresh and given.get("beta") != 0:
        report = _with_change(report, build, read, setup, audit, given)
        report = replace(report, may_be_aimed=not misses)
    return replace(audit, config=report, notes=notes)


def _is_all_but_solved_toy(audit: Audit) -> bool:
    if audit.beta == 0 or tuple(audit.world.prompts) != TOY_PROMPTS:
        return False
    return abs(Target(audit.world, audit.beta).reward.mean().item() - 1) < 0.01


def _with_change(
    report: ConfigReport,
    build: Builder,
    config: Config,
    setup: Setup,
    audit: Audit,
    given: Mapping[str, Any],
) -> ConfigReport:
    if change := smallest_change(build, config, setup, audit.world, given):
        return replace(report, change=change)
    other = setup.alternative() if setup.alternative else None
    if other and is_aimed(other, audit.world, given):
        described = f"{other.report.trainer} with {as_yaml(other.report.settings)}"
        report = replace(report, alternative=described, to_switch=setup.to_switch)
    partial = improvement(build, config, setup, audit, given)
    return replace(report, change={}, improvement=partial)
