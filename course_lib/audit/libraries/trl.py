"""The audit of a TRL config."""

import copy
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from course_lib.audit.config_report import ConfigReport, Edit
from course_lib.audit.libraries import trl_keys
from course_lib.audit.libraries.config import Config, ConfigSource
from course_lib.audit.libraries.pipeline import audit_config
from course_lib.audit.libraries.setup import Setup
from course_lib.audit.libraries.trl_arguments import (
    arguments,
    fields_of,
    foreign_keys,
    moving_keys,
    processes_of,
    typed,
)
from course_lib.audit.libraries.trl_losses import TrlLoss
from course_lib.audit.libraries.trl_source import TESTED, installed, unexpected
from course_lib.audit.pipeline import MAX_BETA
from course_lib.audit.report import Audit
from course_lib.core import World
from course_lib.core.settings import check_between, check_choice, check_count
from course_lib.errors import InputError, summarised

TRAINERS = tuple(trl_keys.MODELLED)
DPO_CONSTANTS = ("label_smoothing", "discopop_tau", "f_alpha_divergence_coef")
EDITS: dict[str, list[Edit]] = {
    "grpo": [
        {"scale_rewards": "none"},
        {"loss_type": "dr_grpo"},
        {"use_bias_correction_kl": True},
        {"importance_sampling_level": "token"},
        {"multi_objective_aggregation": "sum_then_normalize"},
        {"entropy_coef": 0.0},
        {"top_entropy_quantile": 1.0},
    ],
    "rloo": [{"reward_clip_range": None}, {"normalize_advantages": False}],
    "dpo": [{"f_divergence_type": "reverse_kl"}, {"ld_alpha": None}],
}


def audit_trl(
    config: ConfigSource,
    world: World | None = None,
    *,
    trainer: str = "grpo",
    find_change: bool = True,
    **settings: Any,
) -> Audit:
    """Where the installed TRL's own advantages and loss end, when `config` sets them.

    `config` is a YAML or JSON file in TRL's names, or a mapping. `trainer` is "grpo", "rloo" or
    "dpo". `settings` are those of `audit_loss`, and override the config's. With
    `find_change=False` it does not look for the change of config that aims it at π*.
    """
    check_choice("trainer", trainer, TRAINERS)
    if settings.get("group") is not None:
        check_count("group", settings["group"], least=2)
    beta = settings.get("beta")
    imposed = {} if beta is None else {"beta": check_between("beta (β)", beta, 0, MAX_BETA)}

    def build(read: Config) -> Setup:
        return trl_setup(read.edited(imposed), trainer)

    return audit_config(build, config, world, find_change=find_change, **settings)


def trl_setup(config: Config, trainer: str) -> Setup:
    version, fields = installed().__version__, fields_of(trainer)
    foreign = foreign_keys(config, trainer)
    modelled = [key for key in trl_keys.MODELLED[trainer] if key in fields]
    values = {key: typed(config, key, fields[key].type) for key in modelled if key in config.values}
    if trainer == "dpo" and values.get("beta") == 0:
        raise config.error(
            "beta", "must be above 0 for DPO, whose loss is a function of β × margin."
        )
    moving = moving_keys(config, trainer)
    if "use_adaptive_entropy" in moving:
        values["entropy_coef"] = 0.0

    args, loss, notices = _accepted(config, trainer, values)
    if not version.startswith(f"{TESTED}."):
        notices.insert(0, f"The audit was tested with TRL {TESTED}, and not with {version}.")
    regime = {} if trainer == "dpo" else _regime(args, notices)
    notices += _caveats(trainer, args)
    if trainer == "dpo":
        notices += _idle_constants(args, values)

    used = [key for key in modelled if key in values or key in trl_keys.ALWAYS_SHOWN]
    shown = {key: getattr(args, key) for key in used if key not in trl_keys.IN_PART}
    off = [key for key in trl_keys.MOVES_THE_END if key in fields and key not in moving]
    shown |= {key: config.values[key] for key in off if key in config.values}
    unmodelled = {key: trl_keys.MOVES_THE_END[key] for key in moving} | foreign
    for key in config.values:
        if key not in shown:
            unmodelled.setdefault(key, trl_keys.why_left_out(key))
    report = ConfigReport("TRL", version, trainer.upper(), shown, unmodelled, tuple(notices))
    group = getattr(args, "num_generations", None)
    setup = Setup(loss, args.beta, group, report, regime, _edits(trainer, args, regime), moving)
    if trainer != "grpo":
        return setup
    alternative, to_switch = functools.partial(_as_rloo, args, setup), _switch_to_rloo(config)
    return replace(setup, alternative=alternative, to_switch=to_switch, partial=_fewer_biases(args))


def _switch_to_rloo(config: Config) -> str:
    grpo_only = fields_of("grpo").keys() - fields_of("rloo")
    lacking = [key for key in config.values if key in grpo_only]
    steps = [f"Remove {', '.join(lacking)}, which RLOO lacks."] if lacking else []
    if config.values.get("disable_dropout") is not True:
        steps.append("If your model or its LoRA has dropout, set disable_dropout: true.")
    return " ".join([*steps, "To audit that config, give the trainer as rloo."])


def _as_rloo(args: Any, grpo: Setup) -> Setup:
    """No setting takes GRPO's KL term off each token. RLOO has it in the reward."""
    values = {"num_generations": args.num_generations} | ({"beta": args.beta} if args.beta else {})
    values |= {key: value for key, value in grpo.resets.items() if key in fields_of("rloo")}
    if args.steps_per_generation != args.gradient_accumulation_steps:
        values["gradient_accumulation_steps"] = args.steps_per_generation
    return trl_setup(Config("RLOO", values), "rloo")


def _fewer_biases(args: Any) -> Edit:
    """All that GRPO's settings can remove. A KL term for each token stays."""
    edit = {"scale_rewards": "none", "multi_objective_aggregation": "sum_then_normalize"}
    if args.loss_type in ("grpo", "sapo"):  # which divide by each response's length
        edit["loss_type"] = "dapo" if args.importance_sampling_level == "token" else "luspo"
    return _changes(args, edit | ({"use_bias_correction_kl": True} if args.beta else {}))


def _changes(args: Any, edit: Edit) -> Edit:
    return {key: value for key, value in edit.items() if getattr(args, key, value) != value}


def _accepted(
    config: Config, trainer: str, values: Mapping[str, Any]
) -> tuple[Any, TrlLoss, list[str]]:
    """If TRL refuses the values, the error names the keys without which it does not."""
    attempt = functools.partial(_tried, trainer, processes_of(config))
    try:
        return attempt(values)
    except InputError:
        raise
    except Exception as error:
        if not _works(attempt, {}):
            raise unexpected(f"its defaults raise {summarised(error)}") from None
        others = {key: {k: v for k, v in values.items() if k != key} for key in values}
        keys = [key for key in values if _works(attempt, others[key])]
        keys = keys or [key for key in values if not _works(attempt, {key: values[key]})]
        named = " with ".join(map(repr, keys or values))
        refusal = f"{config.source}: TRL's {trainer.upper()} refuses {named}. {summarised(error)}"
        raise InputError(refusal) from None


def _works(attempt: Callable[[Mapping[str, Any]], Any], values: Mapping[str, Any]) -> bool:
    try:
        attempt(values)
    except Exception:
        return False
    return True


def _tried(
    trainer: str, processes: int | None, values: Mapping[str, Any]
) -> tuple[Any, TrlLoss, list[str]]:
    """TRL's config and loss, after one call, since it checks some values only then."""
    notices = []
    if saved := _processes_of_a_saved_run(trainer, values):
        processes, values = saved, {**values, "generation_batch_size": None}
        notices.append(
            "TRL takes only one of generation_batch_size and steps_per_generation. Here they agree "
            f"for {saved} {'process' if saved == 1 else 'processes'}, as in a run's saved settings."
        )
    elif processes is None and trainer != "dpo":
        processes = _fewest_processes(trainer, values)
        if processes > 1 or values.get("generation_batch_size"):
            notices.append(
                f"The batches depend on the number of processes, which was taken as {processes}. "
                "If it is not, give num_processes in the config."
            )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FutureWarning)
        args = arguments(trainer, values, processes or 1)
    notices += [f"TRL warns: {warning.message}" for warning in caught]
    loss = TrlLoss(trainer, args, lambda text: notices.append(f"TRL warns: {text}"))
    names = inspect.signature(loss).parameters
    # In float32, whatever the notebook's default: TRL's alpha_divergence takes no float64.
    batch = {name: torch.ones(1, 2, 1).float() for name in names} | {"beta": 0.5}
    loss(**batch | ({"reward": torch.eye(2)[:1].float()} if "reward" in names else {}))
    return args, loss, notices


def _processes_of_a_saved_run(trainer: str, values: Mapping[str, Any]) -> int | None:
    """TRL works out one of these two from the other, and saves both."""
    total, steps = values.get("generation_batch_size"), values.get("steps_per_generation")
    if not total or not steps:
        return None
    key = "per_device_train_batch_size"
    processes, left = divmod(total, steps * values.get(key, fields_of(trainer)[key].default))
    return None if left else processes


def _fewest_processes(trainer: str, values: Mapping[str, Any]) -> int:
    """With which a generation batch holds whole groups."""
    if values.get("generation_batch_size"):
        return 1
    given = {key: values.get(key, field.default) for key, field in fields_of(trainer).items()}
    steps = given["steps_per_generation"] or given["gradient_accumulation_steps"]
    group = given["num_generations"]
    return group // math.gcd(group, given["per_device_train_batch_size"] * steps)


def _regime(args: Any, notices: list[str]) -> dict[str, int]:
    """TRL makes `num_iterations` passes over a generation's micro-batches, and counts them off."""
    generated, accumulated = args.steps_per_generation, args.gradient_accumulation_steps
    in_all = generated * args.num_iterations
    minibatches = max(1, round(generated / accumulated))
    updates = math.ceil(in_all / accumulated) if generated < accumulated else args.num_iterations
    if accumulated % in_all and minibatches * updates * accumulated != in_all:
        notices.append(
            f"TRL's generations, of {in_all} micro-batches, do not line up with its optimiser "
            f"steps, of {accumulated}. The audit rounds to {minibatches * updates} a generation."
        )
    counts = {"updates": updates, "minibatches": minibatches}
    return {name: count for name, count in counts.items() if count > 1}


def _caveats(trainer: str, args: Any) -> list[str]:
    """Where a setting is modelled, and yet a real run can differ."""
    losses = args.loss_type if trainer == "dpo" else [getattr(args, "loss_type", None)]
    local = [name for name in losses if name in ("bnpo", "sft", "aot", "aot_unpaired")]
    local += _changes(args, {"entropy_coef": 0, "top_entropy_quantile": 1})
    caveats = []
    if local:
        caveats.append(
            f"TRL takes the statistics for {' and '.join(local)} within each micro-batch, and the "
            "audit over its whole batch. With small micro-batches a real run can end elsewhere."
        )
    if "entropy_coef" in local and args.loss_type in ("dr_grpo", "luspo"):
        caveats.append(
            f"With {args.loss_type}, the bonus weighs less against the reward as responses grow "
            "longer. If yours are longer than the task's, the audit overstates it."
        )
    if getattr(args, "temperature", 1) != 1:
        caveats.append(
            "TRL divides the logits of the sampler, the policy and the reference by temperature, "
            "so sampling stays on-policy. This report's policy and reference stand for your models "
            f"sampled at {args.temperature:g}. At another temperature it does not hold."
        )
    return caveats


def _idle_constants(args: Any, values: Mapping[str, Any]) -> list[str]:
    """Only some of DPO's losses read these, and TRL does not say when it ignores one."""
    logps = -3 * torch.rand(4, 1, 8, 2, generator=torch.Generator().manual_seed(0)).float()
    sides = ("chosen", "rejected", "ref_chosen", "ref_rejected")
    batch = {f"{side}_logp": logp for side, logp in zip(sides, logps, strict=True)}
    batch |= {f"{side}_mask": torch.ones_like(logps[0]) for side in sides[:2]}

    def loss(changes: Edit) -> float:
        changed = copy.copy(args)
        vars(changed).update(changes)
        return TrlLoss("dpo", changed, lambda _: None)(**batch, beta=0.5).item()

    fields = fields_of("dpo")
    given = [
        key
        for key in DPO_CONSTANTS
        if key in values and values[key] not in (0, fields[key].default)
    ]
    as_given = loss({}) if given else None
    idle = [key for key in given if loss({key: values[key] / 2}) == as_given]
    return [
        f"With these settings TRL's loss does not read {key}, so it has no effect." for key in idle
    ]


def _edits(trainer: str, args: Any, regime: Mapping[str, int]) -> list[Edit]:
    edits = [edit for edit in EDITS[trainer] if _changes(args, edit)]
    if trainer == "dpo" and args.loss_type != ["sigmoid"]:
        weights = {"loss_weights": None} if args.loss_weights else {}
        edits.insert(0, {"loss_type": "sigmoid", **weights})
    if args.beta == 0:
        edits.insert(0, {"beta": fields_of("rloo")["beta"].default})
    if regime and args.num_iterations > 1:
        edits.append({"num_iterations": 1})
    if regime and args.steps_per_generation != args.gradient_accumulation_steps:
        edits.append({"gradient_accumulation_steps": args.steps_per_generation})
    return edits
