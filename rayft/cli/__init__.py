"""The `rayft` command: arguments in, text out. Heavy imports wait until the arguments are known to be valid."""

from __future__ import annotations

import errno
import os
import signal
import sys
from contextlib import ExitStack, suppress
from io import TextIOWrapper
from typing import Any, cast

from rayft.cli.arguments import Invocation, parse_arguments
from rayft.cli.parser import help_text
from rayft.config import Config
from rayft.errors import InputError, TrainingError, printable
from rayft.interrupts import interrupt
from rayft.recipes import as_recipe
from rayft.report.logs import notes_on_stderr

_SUCCESS = 0
_FAILURE = 1
_BAD_INPUT = 2


def main(argv: list[str] | None = None) -> int:
    """Returns the exit status. With `argv`, another program is the caller, and keeps its signal handlers."""
    owns_process = argv is None
    if owns_process:
        # A thread may outlive the connection after a second Ctrl-C. Ray would start a stock cluster for it.
        os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
        signal.signal(signal.SIGTERM, interrupt)
        # A shell starts its background jobs with Ctrl-C ignored.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, interrupt)
    try:
        _dispatch(sys.argv[1:] if argv is None else argv, owns_process)
        # Here, so that a full disk is not taken for success.
        with suppress(BrokenPipeError):
            sys.stdout.flush()
    except (InputError, TrainingError) as error:
        _complain(f"error: {error}")
        return _BAD_INPUT if isinstance(error, InputError) else _FAILURE
    except KeyboardInterrupt as interruption:
        _complain(f"Interrupted.{interruption}")
        return _FAILURE
    except SystemExit:  # Raised by Ray's own handler of SIGTERM.
        _complain("Interrupted.")
        return _FAILURE
    except BrokenPipeError:  # The reader of the output has gone, and the output was the command's whole purpose.
        return _FAILURE
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        place = error.filename or "the output or a temporary file"
        _complain(f"error: Cannot write {place}: {error.strerror}. Make room on that disk.")
        return _FAILURE
    finally:
        if owns_process:
            _flush_or_drop_output()
    return _SUCCESS


def _complain(text: str) -> None:
    with suppress(OSError):
        print(printable(text), file=sys.stderr)


def _flush_or_drop_output() -> None:
    """Python flushes again as it exits. If that fails, it prints a traceback and changes the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _dispatch(words: list[str], owns_process: bool) -> None:
    # A request for help wins over any mistake in the other words.
    if "-h" in words or "--help" in words:
        print(help_text(words[0]), end="")
        return
    if words == ["--version"]:
        from importlib.metadata import version

        print(f"rayft {version('rayft')}")
        return

    with notes_on_stderr():
        invocation = parse_arguments(words)
    if invocation.config is None:
        _run_on_folders(invocation)
        return
    if owns_process and invocation.command == "convert":
        # A recipe is UTF-8 in any locale.
        cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")
    if owns_process and invocation.command in ("train", "prepare", "predict", "sweep"):
        # A terminal that closes sends this.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with ExitStack() as stack:
        if owns_process and invocation.command in ("train", "eval", "predict", "sweep"):
            from rayft.cluster.head_start import head_start

            stack.enter_context(head_start(invocation.config))
        _run_with_config(invocation.command, invocation.config, invocation.options)


def _run_with_config(command: str, config: Config, options: dict[str, Any]) -> None:
    if command == "train":
        from rayft.run.train import train

        train(config)
    elif command == "plan":
        from rayft.cli.plan import plan

        plan(config, options["json"])
    elif command == "convert":
        print(as_recipe(config), end="")
    elif command == "inspect":
        from rayft.cli.inspect import inspect

        inspect(config, options["json"], options["dump"], options["page"])
    elif command == "eval":
        from rayft.cli.evaluate import evaluate

        evaluate(config, options["json"], options["base_model"], options["compare_base"])
    elif command == "predict":
        from rayft.cli.predict import predict

        predict(config, options.pop("json"), **options)
    elif command == "sweep":
        from rayft.cli.sweep import sweep

        sweep(as_json=options.pop("json"), **options)
    else:
        from rayft.cli.prepare import prepare

        prepare(config)


def _run_on_folders(invocation: Invocation) -> None:
    if invocation.command == "report":
        from rayft.cli.report import report

        report(invocation.folders, **invocation.options)
    elif invocation.command == "export":
        from rayft.cli.export import export

        export(invocation.folders[0], **invocation.options)
    else:
        from rayft.cli.chat import chat

        chat(invocation.folders[0], **invocation.options)
