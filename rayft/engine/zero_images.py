"""ZeRO-3 gathers a module's weights at each call, and ranks call the vision tower different numbers of times."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from rayft.model.packed_model import PackedModel


@contextmanager
def gathering_towers_once(model: PackedModel, deepspeed: Any) -> Iterator[None]:
    """Around `deepspeed.initialize`, which then gives these modules no hooks. They are gathered with the whole model.

    The embeddings are among them, since the stock model calls those for the text around its images.
    """
    if not model.images:
        yield
        return
    embeddings = model.lm.get_input_embeddings()
    unhooked = {*model.images.modules, embeddings}
    parameters = [*model.images.parameters(), *embeddings.parameters()]
    places = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if child in unhooked
    ]
    for parent, name, _ in places:
        setattr(parent, name, None)
    # DeepSpeed must still find their weights.
    model.without_hooks = nn.ParameterList(parameters)
    yield
    del model.without_hooks
    for parent, name, child in places:
        setattr(parent, name, child)
    for parameter in parameters:
        deepspeed.zero.register_external_parameter(model, parameter)
