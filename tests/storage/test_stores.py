"""The storage layer against other people's servers: moto, an emulator of GCS, and Azurite."""

import errno
import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest
from support import clusters, files, plain, ranks, stores, tiny, work
from support.cases import slow

from rayft import Config, InputError, credentials, storage
from rayft.checkpoint.retention import remove_checkpoints_after
from rayft.cli import main
from rayft.credentials import Credentials
from rayft.storage import azure, growing, retries
from rayft.storage import stores as store_layer

ROWS = [{"question": str(number), "answer": 'say "hi",\né夏😀 ' * (number + 1)} for number in range(30)]


def test_files_are_written_listed_read_and_removed(store, tmp_path):
    content = os.urandom(17 << 20)
    names = {"a b/é.json": b"1", "empty": b"", "large.bin": content}
    for name, data in names.items():
        storage.write(storage.join(store.folder, name), data)
    assert storage.children(store.folder) == ["a b", "empty", "large.bin"]
    assert files.contents(store.folder) == names
    storage.download(storage.join(store.folder, "large.bin"), tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content

    storage.remove_files(store.folder, ["empty", "large.bin", "absent"])
    assert files.contents(store.folder) == {"a b/é.json": b"1"}
    storage.remove_files(store.folder, ["a b/é.json"])
    assert not storage.children(store.folder)
    with pytest.raises(FileNotFoundError):
        storage.read(storage.join(store.folder, "empty"))


def test_every_kind_of_file_is_read_as_from_a_disk(store, tmp_path):
    for name, write in files.WRITERS.items():
        location = storage.join(store.folder, name)
        storage.write(location, write(ROWS))
        local = files.write(tmp_path / name, write(ROWS))
        for shuffle in (False, True):
            options = {"chunk_bytes": 1000, "shuffle": shuffle}
            assert files.read(location, **options) == files.read(local, **options), name
    assert files.rows(store.folder) == ROWS * len(files.WRITERS)
    assert files.rows(storage.join(store.folder, "rows.parq*") + "#30") == ROWS
    with pytest.raises(InputError, match="no file or folder"):
        files.rows(storage.join(store.folder, "absent"))


def test_the_folder_of_a_checkpoint_whose_removal_was_cut_short_goes(store):
    paths = ["step-000001/weights-00000.safetensors", "step-000002/checkpoint.json", "step-000003/notes.txt"]
    checkpoints = storage.join(store.folder, "checkpoints")
    for path in paths:
        storage.write(storage.join(checkpoints, path), b"{}")
    storage.remove(storage.join(checkpoints, paths[0]))
    remove_checkpoints_after(store.folder, last_step=2)
    assert storage.children(checkpoints) == ["step-000002", "step-000003"]


def test_model_data_and_output_are_all_on_the_store(store, model_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "cache"))
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [*tiny.UNEQUAL, "{broken"])
    settings = {"global_batch_size": 4, "learning_rate": 1e-2, "save_steps": 1, "save_total_limit": 2}
    wanted = ranks.train(**settings, model=model_dir(), dataset=dataset, output_dir=tmp_path / "whole")

    model = files.upload_folder(model_dir(), storage.join(store.folder, "base"))
    storage.write(storage.join(model, "original/consolidated.pth"), b"not needed")
    settings |= {"model": model, "dataset": storage.join(store.folder, "rows.jsonl")}
    storage.upload(tmp_path / "rows.jsonl", settings["dataset"])
    output = storage.join(store.folder, "out")
    assert len(ranks.train(**settings, output_dir=output, commands=work.stop)) == 1
    plain.assert_same_steps(ranks.train(**settings, output_dir=output), wanted)
    assert storage.children(storage.join(output, "checkpoints")) == ["step-000002", "step-000003"]
    assert not list(tmp_path.glob("cache/**/*.pth"))
    record = json.loads(storage.read(storage.join(output, "model/training.json")))
    assert (record["base_model"], record["base_is_on_the_hub"]) == ("base", False)

    # A local copy counts as the same model.
    shutil.rmtree(tmp_path / "cache")
    for name, flags in (("from-store", []), ("from-disk", ["--base_model", model_dir()])):
        assert main(["export", output, "--merge", "--output_dir", str(tmp_path / name), *flags]) == 0
        plain.assert_same_model(model_dir(), tmp_path / name, plain.load_result(model_dir(), tmp_path / "whole/model"))


@pytest.mark.parametrize("status", [slow(503), stores.HANG_UP])
def test_an_outage_longer_than_the_client_s_own_retries_is_waited_for(store, announcements, monkeypatch, status):
    location = storage.join(store.folder, "file")
    # The outage ends once rayft has said that it waits.
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(retries, "announce", lambda text: (announcements.append(text), store.gate.reset()))
    store.gate.fail(status)
    storage.write(location, b"content")
    assert storage.read(location) == b"content"
    assert announcements[0].startswith("Waiting up to 15 minutes for")


@pytest.mark.parametrize("status", [slow(stores.BAD_GATEWAY), slow(stores.CUT_SHORT), stores.LOSE_ANSWER])
def test_each_request_of_each_operation_may_fail_once(store, status):
    location = storage.join(store.folder, "file")
    content = bytes(range(256)) * 1000

    def operations():
        storage.write(location, content)
        assert storage.file_sizes(store.folder) == {"file": len(content)}
        assert storage.exists(store.folder)
        assert storage.read(location) == content
        with storage.open_file(location) as file:
            assert file.read_at(nbytes=100_000, offset=7) == content[7:100_007]
        storage.remove(location)
        assert not storage.exists(location)

    operations()
    for first in range(1, int(store.gate.requests) + 1):
        store.gate.fail(status, first=first, count=1)
        operations()
    assert store.gate.failures >= 8


def test_a_denial_fails_at_once_and_an_endless_outage_after_its_limit(store, monkeypatch):
    location = storage.join(store.folder, "file")
    store.gate.fail(403)
    for operation in (storage.read, storage.exists, storage.children, lambda at: storage.write(at, b"1")):
        with pytest.raises(OSError) as raised:
            operation(location)
        assert not isinstance(raised.value, retries.GaveUp | FileNotFoundError)
    assert store.gate.requests < 12

    monkeypatch.setenv(retries.WAIT_VARIABLE, "0.01")
    store.gate.fail(stores.BAD_GATEWAY)
    with pytest.raises(OSError, match="still fails after"):
        storage.read(location)


def test_passing_errors_are_waited_for_at_least_ten_minutes(monkeypatch, announcements):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.append(clock.pop() + seconds))

    def failing(number):
        raise OSError(number, os.strerror(number))

    for lasting in (errno.ENOSPC, errno.EACCES, errno.ENOENT):
        with pytest.raises(OSError):
            storage.retrying(lambda number=lasting: failing(number), "a mount")
    assert clock == [0]
    with pytest.raises(retries.GaveUp):
        storage.retrying(lambda: storage.retrying(lambda: failing(errno.ESTALE), "a mount"), "a mount")
    assert 600 < clock[0] < 1000
    assert len(announcements) > 75


def test_each_bucket_is_asked_in_its_own_region(gated_s3, monkeypatch):
    monkeypatch.setattr(store_layer, "_regions", {})
    gated_s3.require("/eu-west-1/")
    for operation in (lambda at: storage.write(at, b"1"), storage.read, storage.exists, storage.children):
        store_layer._regions.clear()
        operation("s3://bucket/in-europe")
    failures = gated_s3.failures
    assert storage.read("s3://bucket/in-europe") == b"1"
    assert gated_s3.failures == failures > 0
    assert os.environ["AWS_REGION"] == "us-east-1"


DRIVER = {"AWS_ACCESS_KEY_ID": "driver", "AWS_SECRET_ACCESS_KEY": "driver-secret", "AWS_SESSION_TOKEN": "expiring"}


@pytest.fixture
def node(monkeypatch):
    """Undoes what adopting credentials does to this process."""
    monkeypatch.setattr(credentials, "_spare_aws_keys", {})
    monkeypatch.setattr(credentials, "_of_driver", {})
    for name in DRIVER:
        monkeypatch.setenv(name, os.environ.get(name, ""))


def test_a_node_uses_its_own_keys_and_the_driver_s_only_if_those_are_denied(gated_s3, node):
    Credentials(DRIVER).adopt()
    gated_s3.require("Credential=dummy/")
    storage.write("s3://bucket/with-keys", b"1")
    assert not gated_s3.failures and not os.environ["AWS_SESSION_TOKEN"]
    gated_s3.require("Credential=driver/")
    assert storage.read("s3://bucket/with-keys") == b"1"
    gated_s3.require("Credential=nobody/")
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        storage.read("s3://bucket/with-keys")


def test_a_node_s_role_comes_first_on_aws_and_not_on_another_store(node, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    Credentials(DRIVER).adopt()
    assert "AWS_ACCESS_KEY_ID" not in os.environ
    assert credentials.redact("it is driver-secret") == "it is <AWS_SECRET_ACCESS_KEY>"
    Credentials(DRIVER | {"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"]}).adopt()
    assert os.environ["AWS_ACCESS_KEY_ID"] == "driver"


def test_locations_on_azure(monkeypatch):
    monkeypatch.setattr(azure, "_filesystem", dict)
    with pytest.raises(InputError, match="account of data is not known"):
        azure.resolve("data", "rows.jsonl", {})
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "mine")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sv=1&sig=secret")
    options, path = azure.resolve("data", "a/rows.jsonl", {})
    assert (options["account_name"], options["sas_token"], path) == ("mine", "?sv=1&sig=secret", "data/a/rows.jsonl")
    options, _ = azure.resolve("data@other.dfs.core.chinacloudapi.cn", "", {})
    assert (options["account_name"], options["sas_token"]) == ("other", None)
    assert options["blob_storage_authority"] == ".blob.core.chinacloudapi.cn"
    assert "secret" not in credentials.redact("GET https://host/data?se=1&sig=secret%3D failed")
    with pytest.raises(InputError, match="holds credentials"):
        Config(model="m", dataset="abfs://data@mine.dfs.core.windows.net/rows.jsonl?sv=1&sig=secret")


def test_a_growing_file_is_whole_for_readers_and_costs_in_proportion(store):
    location = storage.join(store.folder, "metrics.jsonl")
    file = growing.open_growing(location)
    content = b""
    for number in range(60):
        line = f"{number:10000}\n".encode()
        content += line
        file.append(line)
        file.save()
        if number % 20 == 19:
            assert growing.read_growing(location) == content
    assert storage.read(location) != content
    assert store.gate.bytes_written < 4 * len(content)

    # As after a kill.
    file = growing.open_growing(location)
    assert file.content() == content
    file.replace(content[:20_002])
    file.append(b"last\n")
    file.save(whole=True)
    assert files.contents(store.folder) == {"metrics.jsonl": content[:20_002] + b"last\n"}


def test_ctrl_c_ends_a_command_whose_threads_wait_for_the_store(model_dir):
    with stores.in_memory({"rows.jsonl": files.jsonl(ROWS)}) as gate:
        # After the file was found, when threads open it.
        gate.fail(stores.BAD_GATEWAY, first=2)
        words = ["inspect", "--model", model_dir(), "--dataset", stores.s3_location(gate, "rows.jsonl")]
        with clusters.running([clusters.BIN / "rayft", *words]) as process:
            assert "Waiting up to 15 minutes for s3://bucket/rows.jsonl" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1] == "Interrupted.\n"


def test_a_file_that_is_being_replaced_is_read_in_one_version(store):
    location = storage.join(store.folder, "file")
    versions = [b"short", b"a little longer"]
    storage.write(location, versions[0])
    store.gate.delay = 0.02
    done = threading.Event()

    def replace():
        for version in cycle(versions):
            storage.write(location, version)
            if done.wait(0.2):
                return

    with ThreadPoolExecutor() as threads:
        writer = threads.submit(replace)
        try:
            # On Azure it is empty for a moment.
            seen = {storage.read(location) for _ in range(40)} - {b""}
        finally:
            done.set()
        writer.result()
    assert seen == set(versions)


@pytest.mark.parametrize("words", [["report"], ["export", "run", "--output_dir"], ["chat"]])
def test_no_command_takes_or_shows_a_key_in_a_uri(words, capfd):
    assert main([*words, "s3://key:the-secret@bucket/run"]) == 2
    message = capfd.readouterr().err
    assert "holds credentials" in message and "the-secret" not in message
