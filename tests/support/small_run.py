"""Three steps on two workers, in the plain loop's order."""

from rayft.model.packed_model import PackedModel
from support import plain, tiny


def settings(model, folder):
    return {
        "model": model,
        "dataset": tiny.write_jsonl(folder / "rows.jsonl", tiny.UNEQUAL),
        "output_dir": folder,
        "shuffle": False,
        "lr_scheduler_type": "constant",
        "learning_rate": 1e-3,
        "global_batch_size": 5,
        "num_workers": 2,
        "micro_batch_tokens": 150,
    }


def reference(model, train_type):
    return plain.train(model, tiny.UNEQUAL, train_type, batch=5, rates=[1e-3] * 3)


def change_loss(monkeypatch, change):
    """Stands in for what only a real device does. Forked ranks inherit it."""
    forward = PackedModel.forward

    def changed_forward(model, batch, loss_function):
        loss, metrics = forward(model, batch, loss_function)
        return change(loss, batch), metrics

    monkeypatch.setattr(PackedModel, "forward", changed_forward)
