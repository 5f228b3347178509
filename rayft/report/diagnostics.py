"""The problems that a run's measurements show, each with the flag that fixes it."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean

from rayft.config.objectives import OBJECTIVES
from rayft.data.rows import LEFT_OUT, TOO_LONG
from rayft.plan.fitting import USABLE, gibibytes
from rayft.report.history import History

# The last validation loss counts as risen above this multiple of the lowest.
_RISEN_LOSS_RATIO = 1.02
# Near a loss of 0, any noise passes that ratio.
_TOLERATED_RISE = 0.01
# Of a log-probability to its earlier value, in the mean of this many steps.
_COLLAPSE_RATIO = 1.5
_COMPARED_STEPS = 10
_MAX_BAD_ROW_FRACTION = 0.02
_MAX_CUT_OFF_FRACTION = 0.2
_TOLERATED_LONG_ROWS = 2
_MAX_DATA_WAIT_FRACTION = 0.05
_TOLERATED_DATA_WAIT_SECONDS = 1
# For checkpoints, and for validation.
_MAX_OVERHEAD_FRACTION = 0.2
_TOLERATED_OVERHEAD_SECONDS = 60
_MAX_MEMORY_FRACTION = 0.95
_MAX_OVERFLOW_FRACTION = 0.05
# Ends the advice to change a setting that a resumed run must keep.
_IN_A_NEW_RUN = ", with a new --output_dir"


def diagnose(run: History) -> list[str]:
    """Only what the measurements show. The plan's warnings were printed when the run started."""
    if not run.steps:
        return []
    checks = (
        _validation_loss,
        _collapse,
        _cut_off,
        _long_rows,
        _unusable_rows,
        _data_wait,
        _overheads,
        _sharding,
        _memory,
        _overflows,
    )
    return [problem for check in checks for problem in check(run)]


def all_problems(run: History) -> list[str]:
    """For a reader who did not see the run start: the plan's warnings, and then what the measurements show."""
    return [*run.plan["warnings"], *diagnose(run)]


def _validation_loss(run: History) -> Iterator[str]:
    # A task's metric may still rise while the loss does.
    if not run.evaluations or run.settings.get("metric_for_best_model", "loss") != "loss":
        return
    best = min(run.evaluations, key=lambda line: line["eval_loss"])
    last = run.evaluations[-1]
    if last["eval_loss"] <= max(_RISEN_LOSS_RATIO * best["eval_loss"], best["eval_loss"] + _TOLERATED_RISE):
        return
    rise = f"The validation loss rose from {best['eval_loss']:.3f} at step {best['step']} to {last['eval_loss']:.3f}."
    if best["step"] == 0:
        yield f"{rise} Training made the model worse. Lower --learning_rate{_IN_A_NEW_RUN}."
    elif run.settings.get("load_best_model_at_end"):
        yield f"{rise} The saved model is the best step's. Fewer --num_train_epochs would save time."
    else:
        yield f"{rise} Use --load_best_model_at_end and --early_stopping_patience 3, or fewer epochs{_IN_A_NEW_RUN}."


def _collapse(run: History) -> Iterator[str]:
    """A margin also grows while both answers become less likely, and the model's text then gets worse.

    With a reference, the fall is the reward / beta, as a fraction of the reference's log-probability.
    Without one, it is the change from the first steps to the last.
    """
    names = [f"{kind}/{side}" for kind in ("rewards", "logps") for side in ("chosen", "rejected")]
    steps = [line for line in run.steps if all(line.get(name) is not None for name in names)]
    if len(steps) < 2:
        return
    count = min(_COMPARED_STEPS, len(steps) // 2)
    ratios = []
    for side in ("chosen", "rejected"):
        now = fmean(line[f"logps/{side}"] for line in steps[-count:])
        if OBJECTIVES[run.settings["objective"]].needs:
            before = now - fmean(line[f"rewards/{side}"] for line in steps[-count:]) / run.settings["beta"]
        else:
            before = fmean(line[f"logps/{side}"] for line in steps[:count])
        ratios.append(now / before if before < 0 else 1)
    if min(ratios) > _COLLAPSE_RATIO:
        yield (
            f"Both answers' probabilities have collapsed: the log-probability of the chosen ones is {ratios[0]:.1f} "
            f"times what it was, and of the rejected ones {ratios[1]:.1f} times. The model's own answers may have "
            f"become worse. Add --sft_weight 1, or lower --learning_rate{_IN_A_NEW_RUN}."
        )


def _cut_off(run: History) -> Iterator[str]:
    line = run.result_evaluation() or {}
    if line.get("eval_cut_off", 0) > _MAX_CUT_OFF_FRACTION * line.get("eval_answers", 0):
        yield (
            f"{line['eval_cut_off']:,} of {line['eval_answers']:,} generated answers did not end, which lowers their "
            "metrics. If they do not repeat themselves, raise --max_new_tokens."
        )


def _rows_read(run: History) -> float:
    # Older runs did not record new_rows.
    used = run.total("new_rows") or run.total("examples")
    return used + run.rejected.total()


def _long_rows(run: History) -> Iterator[str]:
    rows = _rows_read(run)
    rejected = run.rejected[TOO_LONG]
    truncated = int(run.total("truncated_rows"))
    if rejected + truncated <= max(_TOLERATED_LONG_ROWS, _MAX_BAD_ROW_FRACTION * rows):
        return
    outcomes = []
    if rejected:
        outcomes.append(f"{rejected:,} rejected")
    if truncated:
        outcomes.append(f"{truncated:,} truncated")
    max_length = run.plan["max_length"]
    yield (
        f"Many rows are over {max_length:,} tokens: of {rows:,.0f}, {' and '.join(outcomes)}. "
        f"Use --max_length {2 * max_length}{_IN_A_NEW_RUN}."
    )


def _unusable_rows(run: History) -> Iterator[str]:
    rows = _rows_read(run)
    unusable = run.rejected.total() - sum(run.rejected[reason] for reason in (TOO_LONG, *LEFT_OUT))
    if unusable > _MAX_BAD_ROW_FRACTION * rows:
        yield (
            f"{unusable:,} of {rows:,.0f} rows could not be used. `rayft inspect` tells why, and --strict stops at one."
        )


def _data_wait(run: History) -> Iterator[str]:
    breakdown = run.time_breakdown()
    # The first wait is the tokenizers' start, and so is a single long one, after a restart.
    waits = sorted(line["data_wait_seconds"] for line in run.steps[1:])
    usual_waits = sum(waits[:-1])
    if usual_waits <= max(_TOLERATED_DATA_WAIT_SECONDS, _MAX_DATA_WAIT_FRACTION * breakdown.total):
        return
    actors = run.settings.get("dataset_num_proc") or max(1, run.plan["num_workers"])
    yield (
        f"The workers were starved for data, {breakdown.fraction(breakdown.data_wait):.0%} of the time. "
        f"Use --dataset_num_proc {2 * actors} with CPUs to spare for it, or tokenize once with `rayft prepare`."
    )


def _overheads(run: History) -> Iterator[str]:
    breakdown = run.time_breakdown()
    overheads = [
        ("checkpoints", breakdown.checkpoints, "--save_steps or --save_minutes"),
        ("validation", breakdown.validation, "--eval_steps"),
    ]
    for name, seconds, flag in overheads:
        fraction = breakdown.fraction(seconds)
        if fraction > _MAX_OVERHEAD_FRACTION and seconds > _TOLERATED_OVERHEAD_SECONDS:
            yield f"{fraction:.0%} of the time went to {name}. Raise {flag}."


def _sharding(run: History) -> Iterator[str]:
    """Whether ZeRO-3 left room for whole weights: peak + (workers - 1) * a worker's shard of the weights.

    FSDP is not checked. Its transfers overlap with the computation, so it may be the fastest although the model fits.
    """
    plan = run.plan
    if plan["strategy"] != "zero3" or plan["backend"] != "nccl" or plan["offload"] or plan["num_workers"] <= 1:
        return
    other_shards = (plan["num_workers"] - 1) * plan["memory_bytes"]["weights"]
    unsharded_peak = _peak_memory(run) + other_shards
    if unsharded_peak < USABLE * plan["device_memory_bytes"]:
        yield (
            "The model is sharded more than needed: with whole weights, a worker would peak at about "
            f"{gibibytes(unsharded_peak)}. Use --strategy zero2."
        )


def _memory(run: History) -> Iterator[str]:
    plan = run.plan
    peak = _peak_memory(run)
    if plan["accelerator"] != "CPU" and peak > _MAX_MEMORY_FRACTION * plan["device_memory_bytes"]:
        tokens = max(plan["max_length"], plan["micro_batch_tokens"] // 2)
        yield f"Memory peaked at {gibibytes(peak)}, close to the device's limit. Use --micro_batch_tokens {tokens}."


def _peak_memory(run: History) -> int:
    return max(line["peak_memory_bytes"] for line in run.steps)


def _overflows(run: History) -> Iterator[str]:
    skipped = sum(line["grad_norm"] is None for line in run.steps)
    if skipped > _MAX_OVERFLOW_FRACTION * len(run.steps):
        yield f"fp16 overflowed in {skipped} steps, which were skipped. Lower --learning_rate."
