"""The flags and defaults of `swift rlhf`, from ms-swift's `RLHFArguments` and `swift.rlhf_trainers`."""

from __future__ import annotations

from rayft.errors import InputError
from rayft.recipes import objectives, trainer
from rayft.recipes.objectives import NOT_SFT, OFF_POLICY, PREFERENCES, WITH_REFERENCE, under
from rayft.recipes.rules import Draft, Settings, as_list, no_effect, refused, table, to

# `swift sft` has none of these, and `swift rlhf` without rlhf_type runs DPO.
_OF_DPO = ("beta", "rpo_alpha", "ld_alpha", "label_smoothing", "loss_weights", "ref_model", "ref_adapters")
_OF_OTHERS = """cpo_alpha simpo_gamma desirable_weight undesirable_weight teacher_model teacher_adapters
    teacher_model_server lmbda sft_alpha seq_kd gkd_logits_topk"""


def objective_of(draft: Draft) -> str:
    given = draft.given
    if draft.is_on("rlhf_type"):
        if given["rlhf_type"] == "cpo" and as_list(given.get("loss_type")) == ["simpo"]:
            return "simpo"
        same = {name: name for name in PREFERENCES}
        return objectives.named_objective("rlhf_type", given["rlhf_type"], gkd="distill", **same)
    for key in _OF_OTHERS.split():
        if key in given:
            raise InputError(f"{key} is not for supervised training. Name the method with --rlhf_type or --objective.")
    for key in _OF_DPO:
        if key in given:
            draft.notes.append(f"The objective is dpo, since {key} is a flag of `swift rlhf`, and that is its default.")
            return "dpo"
    return "sft"


def finish(settings: Settings, draft: Draft) -> None:
    if draft.objective not in NOT_SFT:
        return
    if draft.given.get("rlhf_type") == "cpo" and draft.objective == "simpo" and "beta" not in draft.given:
        # The default of 2 comes only with the name simpo.
        settings["beta"] = 0.1
    if "loss_scale" not in draft.given and draft.objective != "orpo":
        objectives.learn_last_answer(settings)
    objectives.finish_reference(settings, draft)
    objectives.disable_dropout(settings, draft)
    if draft.given.get("rlhf_type") == "gkd" and draft.objective == "distill":
        _check_gkd(settings, draft)


def _check_gkd(settings: Settings, draft: Draft) -> None:
    if "lmbda" not in draft.given:
        raise InputError(f"lmbda is 0.5 by default, and that is refused: {OFF_POLICY}. Give --lmbda 0.")
    if not settings.get("teacher_model"):
        raise InputError("gkd without teacher_model is refused: the model in training cannot be its own teacher.")


RULES = table(
    ("rlhf_type", objectives.NAMES_THE_OBJECTIVE),
    ("beta", under(NOT_SFT, to("beta"))),
    ("loss_type", objectives.loss_type(refused(trainer.NO_SUCH_LOSS))),
    ("loss_weights", under(["dpo"], trainer.READ_ELSEWHERE)),
    ("label_smoothing", under(["dpo", "simpo"], to("label_smoothing"))),
    ("rpo_alpha", under(["dpo"], to("sft_weight"))),
    ("ld_alpha", under(["dpo"], objectives.LD_ALPHA)),
    ("cpo_alpha", under(["simpo"], to("sft_weight"))),
    ("simpo_gamma", under(["simpo"], to("simpo_gamma"))),
    ("desirable_weight", under(["kto"], to("desirable_weight"))),
    ("undesirable_weight", under(["kto"], to("undesirable_weight"))),
    ("ref_model", under(WITH_REFERENCE, objectives.model_under("ref_adapters", "ref_model"))),
    ("ref_adapters", under(WITH_REFERENCE, objectives.one_adapter("ref_model"))),
    ("ref_model_revision", under(WITH_REFERENCE, objectives.NO_REVISION)),
    ("teacher_model", under(["distill"], objectives.model_under("teacher_adapters", "teacher_model"))),
    ("teacher_adapters", under(["distill"], objectives.one_adapter("teacher_model"))),
    ("teacher_model_revision", under(["distill"], objectives.NO_REVISION)),
    ("sft_alpha", under(["distill"], to("sft_weight"))),
    ("temperature", under(["distill"], to("distill_temperature"), otherwise=trainer.EVALUATING)),
    ("lmbda seq_kd", under(["distill"], refused(OFF_POLICY))),
    ("gkd_logits_topk", under(["distill"], refused("rayft compares the whole vocabulary"))),
    ("teacher_model_server", under(["distill"], refused("the workers run the teacher. Give --teacher_model"))),
    ("teacher_deepspeed offload_teacher_model", no_effect("the planner places the teacher")),
    ("ref_model_type teacher_model_type", trainer.FROM_THE_FILES),
    ("max_completion_length use_vllm vllm_* sleep_level offload_model offload_optimizer", objectives.NOTHING_GENERATED),
    ("discopop_tau", trainer.OF_REFUSED),
)
DEFAULTS: dict[str, Settings] = {
    # ms-swift's SimPO is CPO's trainer, whose supervised term stays on.
    "simpo": {"sft_weight": 1.0},
    "distill": {"beta": 0.5, "distill_temperature": 0.9},
}
