"""What a run's records say in words, each with the flag that mends it."""

from __future__ import annotations

from collections.abc import Iterator

from rayft.plan.fitting import USABLE, gibibytes
from rayft.report.history import History

# These settings cannot change when a run goes on.
_ANEW = ", with a new --output_dir"


def diagnose(run: History) -> list[str]:
    checks = (_validation, _rows, _time, _sharding, _memory, _overflows) if run.steps else ()
    return [text for check in checks for text in check(run)]


def _validation(run: History) -> Iterator[str]:
    if not run.evaluations:
        return
    best, last = min(run.evaluations, key=lambda line: line["eval_loss"]), run.evaluations[-1]
    if last["eval_loss"] <= 1.02 * best["eval_loss"]:
        return
    rise = f"The validation loss rose from {best['eval_loss']:.3f} at step {best['step']} to {last['eval_loss']:.3f}."
    if not best["step"]:
        yield f"{rise} Training made the model worse. Lower --learning_rate{_ANEW}."
    elif run.settings.get("load_best_model_at_end"):
        yield f"{rise} The result is the best step's. Fewer --num_train_epochs would save the rest."
    else:
        yield f"{rise} Use --load_best_model_at_end and --early_stopping_patience 3, or fewer epochs{_ANEW}."


def _rows(run: History) -> Iterator[str]:
    rows = run.rejected.total() + (run.total("new_rows") or run.total("examples"))
    dropped, cut = run.rejected["too long"], int(run.total("truncated_rows"))
    if dropped + cut > max(2, 0.02 * rows):
        limit = run.plan["max_length"]
        fates = " and ".join(f"{count:,} {fate}" for fate, count in (("left out", dropped), ("cut", cut)) if count)
        yield f"Many rows are over {limit:,} tokens: of {rows:,.0f}, {fates}. Use --max_length {2 * limit}{_ANEW}."
    if (others := run.rejected.total() - dropped) > 0.02 * rows:
        yield f"{others:,} of {rows:,.0f} rows could not be used. `rayft inspect` tells why, and --strict stops at one."


def _time(run: History) -> Iterator[str]:
    seconds = run.seconds()
    share = {name: part / max(1e-9, sum(seconds.values())) for name, part in seconds.items()}
    # A single long wait is the tokenizers' start after a restart.
    waits = sorted(line["data_wait_seconds"] for line in run.steps[1:])
    if sum(waits[:-1]) > max(1, 0.05 * sum(seconds.values())):
        more = 2 * (run.settings.get("dataset_num_proc") or max(1, run.plan["num_workers"]))
        yield (
            f"The workers were starved for data, {share['waiting for data']:.0%} of the time. Use --dataset_num_proc "
            f"{more} with CPUs to spare for it, or tokenize once with `rayft prepare`."
        )
    for part, flag in (("checkpoints", "--save_steps or --save_minutes"), ("validation", "--eval_steps")):
        if share[part] > 0.2 and seconds[part] > 60:
            yield f"{share[part]:.0%} of the time went to {part}. Raise {flag}."


def _sharding(run: History) -> Iterator[str]:
    """The planner's own warning, or the measured peak if that leaves room for all the weights.

    Not under FSDP, whose transfers run beside the computation, and which may be the fastest although the model fits.
    """
    plan = run.plan
    if warnings := [text for text in plan["warnings"] if text.endswith(" is faster.")]:
        yield from (f"The work is sharded more than needed. {text}" for text in warnings)
    elif plan["strategy"] == "zero3" and plan["backend"] == "nccl" and not plan["offload"]:
        parts, peak = plan["memory_bytes"], max(line["peak_memory_bytes"] for line in run.steps)
        whole = peak + (plan["num_workers"] - 1) * parts["weights"]
        if plan["num_workers"] > 1 and whole < USABLE * plan["device_memory_bytes"]:
            yield (
                f"The model is sharded more than needed: with whole weights, a worker would peak at about "
                f"{gibibytes(whole)}. Use --strategy zero2."
            )


def _memory(run: History) -> Iterator[str]:
    peak, plan = max(line["peak_memory_bytes"] for line in run.steps), run.plan
    if plan["accelerator"] != "CPU" and peak > 0.95 * plan["device_memory_bytes"]:
        tokens = max(plan["max_length"], plan["micro_batch_tokens"] // 2)
        yield f"Memory peaked at {gibibytes(peak)}, close to all there is. Use --micro_batch_tokens {tokens}."


def _overflows(run: History) -> Iterator[str]:
    if (skipped := sum(line["grad_norm"] is None for line in run.steps)) > 0.05 * len(run.steps):
        yield f"fp16 overflowed in {skipped} steps, which were skipped. Lower --learning_rate."
