"""A mistake in a chat costs one message, and not the conversation."""

import io
import sys

import pytest
import torch

from rayft import Chat, InputError
from rayft.checkpoint.trained import TrainedModel
from rayft.cli import main

TOO_LONG = "x" * 20_000


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_question_without_an_answer_is_forgotten(model_dir):
    chat = Chat(model_dir(), max_new_tokens=4)
    with pytest.raises(InputError, match="Start a shorter one"):
        chat.ask(TOO_LONG)
    assert chat.ask("one") == Chat(model_dir(), max_new_tokens=4).ask("one")


@pytest.mark.parametrize(("stdin", "status", "answers"), [(Terminal, 0, 1), (io.StringIO, 2, 0)])
def test_a_person_can_go_on_and_a_script_fails(model_dir, capfd, monkeypatch, stdin, status, answers):
    monkeypatch.setattr(sys, "stdin", stdin("/image absent.png\nwhat is this?\none\n"))
    assert main(["chat", model_dir(), "--max_new_tokens", "1"]) == status
    errors = capfd.readouterr().err
    assert errors.count("error: ") == 1
    assert errors.count("Cut off after 1 tokens") == answers


@pytest.mark.parametrize("options", [{"temperature": -1}, {"max_new_tokens": 0}, {"tools": [5]}])
def test_options_are_checked_before_the_model_is_looked_for(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Chat("./absent", **options)


def test_a_model_that_is_too_large_is_told(model_dir, monkeypatch):
    def load(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TrainedModel, "load", load)
    with pytest.raises(InputError, match="does not fit on one device"):
        Chat(model_dir())
