"""What goes to run.log, and what goes to the terminal."""

import io
import logging
import os

import pytest

from rayft.report.logs import captured_output

logger = logging.getLogger("rayft.some_module")


@pytest.fixture(params=["", "rayft"])
def callers_stream(request):
    """Where a calling program's handler writes, on the root logger or on rayft's."""
    stream = io.StringIO()
    handler = logging.StreamHandler(stream)
    logging.getLogger(request.param).addHandler(handler)
    yield stream
    logging.getLogger(request.param).removeHandler(handler)


def test_records_reach_the_log_once_and_not_the_callers_handlers(callers_stream, capfd):
    with captured_output() as log, captured_output():
        logger.debug("a detail")
        logger.info("a fact")
        logger.warning("a problem")
        lines = log.take().decode().splitlines()
    assert [line.rpartition(": ")[2] for line in lines] == ["a fact", "a problem"]
    assert capfd.readouterr() == ("", "")

    logger.warning("afterwards")
    assert callers_stream.getvalue() == "afterwards\n"


def test_the_file_descriptors_are_captured_and_restored(capfd):
    with captured_output() as log:
        os.write(1, b"from a library\n")
        print("for the user", file=log.terminal, flush=True)
        assert log.take() == b"from a library\n"
    os.write(2, b"afterwards\n")
    assert capfd.readouterr() == ("for the user\n", "afterwards\n")
