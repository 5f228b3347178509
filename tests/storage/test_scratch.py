"""The temporary folder of a killed process goes, and no other does."""

import errno
import fcntl
import multiprocessing
import os
import signal
import socket

from rayft.storage import ScratchFolder


def be_killed_with_a_folder(parent, keep=False):
    def work():
        scratch = ScratchFolder(parent)
        (scratch.path / "weights").write_text("large")
        if keep:
            scratch.keep()
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_the_next_folder_removes_that_of_a_killed_process_and_not_one_in_use(tmp_path):
    with ScratchFolder(tmp_path) as in_use:
        be_killed_with_a_folder(tmp_path)
        assert len(list(tmp_path.glob("*/weights"))) == 1
        with ScratchFolder(tmp_path) as new:
            assert set(tmp_path.iterdir()) == {in_use, new}
    assert not list(tmp_path.iterdir())


def test_files_that_were_kept_for_the_user_stay(tmp_path):
    be_killed_with_a_folder(tmp_path, keep=True)
    ScratchFolder(tmp_path).close()
    assert len(list(tmp_path.glob("*/weights"))) == 1


def test_the_folder_of_another_machine_stays(tmp_path, monkeypatch):
    be_killed_with_a_folder(tmp_path)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    ScratchFolder(tmp_path).close()
    assert len(list(tmp_path.glob("*/weights"))) == 1


def test_a_folder_that_could_not_be_locked_is_not_taken_for_abandoned(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", refuse)
        unlocked = ScratchFolder(tmp_path)
    ScratchFolder(tmp_path).close()
    assert unlocked.path.exists()
    unlocked.close()
    assert not list(tmp_path.iterdir())
