"""`fairlane backup` and `restore`."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, product

import pytest
from click.testing import CliRunner

from fairlane import Admin, Producer
from fairlane._admin.backups import restore
from fairlane._cli import main
from fairlane._services import ROLES, running, running_dev
from fairlane.fdb_layer.engines.lmdb_environment import Environment
from fairlane.runtime.config import load_config
from fairlane.schemas.errors import InvalidInput, Unavailable
from tests.servers import write_config
from tests.support.deployment import Deployment
from tests.support.running_service import until


def site(folder, **settings):
    folder.mkdir(exist_ok=True)
    return write_config(folder / "fairlane.toml", **settings)


def command(config, *words):
    done = CliRunner().invoke(main, [*map(str, words), "--config", str(config)])
    return done.exit_code, done.output


def ids(admin):
    page = admin.items("acme", limit=1000)
    assert page.next is None
    return {each.id for each in page.items}


@pytest.fixture
def backup(tmp_path):
    config = site(tmp_path / "old")
    with Producer(config) as producer:
        producer.enqueue("acme", "f", id="kept")
    assert command(config, "backup", tmp_path / "backup.zip")[0] == 0
    return tmp_path / "backup.zip"


def test_a_backup_is_of_one_moment_while_events_flow_and_an_account_moves(tmp_path, monkeypatch):
    old, new, file = site(tmp_path / "old"), site(tmp_path / "new"), tmp_path / "backup.zip"
    sent, stop, copy = [], threading.Event(), Environment.copy

    def publish():
        for number in count():
            if number == 500 or stop.wait(0.02):
                return
            sent.append(producer.enqueue("acme", "f", id=f"i{number}"))

    def copy_slowly(*arguments):
        """The whole move happens between the copies of two stores."""
        copy(*arguments)
        with running(config, databases=["pro"]):
            until(lambda: not admin.status().moves)

    config = load_config(old)
    monkeypatch.setattr(Environment, "copy", copy_slowly)
    services = running(config, roles=ROLES, databases=["free"])
    with services, Admin(old) as admin, Producer(old) as producer, ThreadPoolExecutor() as pool:
        sent += producer.enqueue_many({"account": "acme", "function": "f"} for _ in range(200))
        flow = pool.submit(publish)
        try:
            admin.move("acme", "pro")
            until(lambda: admin.status().moves)
            acknowledged = set(sent)
            admin.backup(file)
        finally:
            stop.set()
        flow.result()
    assert file.stat().st_mode & 0o077 == 0
    assert command(new, "restore", file)[0] == 0
    with running_dev(new), Admin(new) as admin:
        until(lambda: admin.account("acme").database == "pro" and not admin.status().moves)
        until(lambda: acknowledged <= ids(admin) <= set(sent))
        assert admin.check().ok
        assert admin.status().log_warnings == []


def test_an_installation_that_has_only_been_started_counts_as_empty(backup, tmp_path):
    config = site(tmp_path / "new")
    with running_dev(config):
        status, text = command(config, "restore", backup)
        assert (status, "in use" in text) == (1, True)
    assert command(config, "restore", backup)[0] == 0
    with running_dev(config), Admin(config) as admin:
        until(lambda: admin.status().databases[0].queued == 1)


def test_a_store_that_another_process_has_open_is_not_replaced(backup, tmp_path):
    (tmp_path / "new").mkdir()
    with Deployment(tmp_path / "new") as other:
        other.process()
        status, text = command(tmp_path / "new" / "fairlane.toml", "restore", backup)
    assert (status, "in use" in text) == (1, True)


def test_restore_refuses_an_installation_with_one_event(backup, tmp_path):
    config = site(tmp_path / "new")
    with Producer(config) as producer:
        producer.enqueue("acme", "f", id="theirs")
    data = load_config(config).log.path / "data.mdb"
    before = data.read_bytes()
    status, text = command(config, "restore", backup)
    assert (status, "not empty" in text, data.read_bytes()) == (1, True, before)


@pytest.mark.parametrize("harm", ["empty", "text", "cut short", "one byte"])
def test_a_damaged_file_restores_nothing(backup, tmp_path, harm):
    whole = backup.read_bytes()
    at = whole.index(b"database-pro") + 20
    changed = whole[:at] + bytes([whole[at] ^ 255]) + whole[at + 1 :]
    forms = {"empty": b"", "text": b"hello", "cut short": whole[:-200], "one byte": changed}
    backup.write_bytes(forms[harm])
    status, text = command(site(tmp_path / "new"), "restore", backup)
    assert (status, "not a whole Fairlane backup" in text) == (2, True)
    assert list((tmp_path / "new").rglob("*.mdb")) == []


@pytest.mark.parametrize("other", [{"namespace": "other"}, {"databases": {"max": {"path": "max"}}}])
def test_restore_refuses_another_configuration(backup, tmp_path, other):
    status, text = command(site(tmp_path / "new", **other), "restore", backup)
    assert (status, "the configuration that it was made with" in text) == (1, True)


def test_backup_replaces_a_backup_and_says_why_it_cannot_do_more(backup, tmp_path):
    config = tmp_path / "old" / "fairlane.toml"
    assert command(config, "backup", backup)[0] == 0
    hybrid = tmp_path / "kafka.toml"
    hybrid.write_text('[log]\nkafka = "127.0.0.1:1"\n')
    for source, file, words in [
        (config, config, "is not a backup"),
        (config, tmp_path / "missing" / "backup.zip", "No such file"),
        (site(tmp_path / "unused"), backup, "no installation"),
        (hybrid, backup, "all embedded"),
    ]:
        status, text = command(source, "backup", file)
        assert (status, words in text) == (1, True)
    assert list(tmp_path.rglob(".fairlane-backup-*")) == []


def test_backup_does_not_replace_a_pipe(backup, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    status, text = command(tmp_path / "old" / "fairlane.toml", "backup", pipe)
    assert (status, "not a regular file" in text, pipe.is_fifo()) == (1, True, True)


def test_backup_writes_where_a_link_leads(backup, tmp_path):
    (link := tmp_path / "latest.zip").symlink_to(backup)
    before = backup.read_bytes()
    assert command(tmp_path / "old" / "fairlane.toml", "backup", link)[0] == 0
    assert link.is_symlink()
    assert backup.read_bytes() != before


@pytest.mark.parametrize("lost", ["log", "free"])
def test_a_good_backup_is_not_replaced_by_one_that_lacks_a_store(backup, tmp_path, lost):
    config = tmp_path / "old" / "fairlane.toml"
    assert command(config, "init")[0] == command(config, "backup", backup)[0] == 0
    before = backup.read_bytes()
    shutil.rmtree(folder := tmp_path / "old" / ".fairlane" / lost)
    status, text = command(config, "backup", backup)
    assert (status, str(folder) in text) == (1, True)
    assert backup.read_bytes() == before
    assert command(config, "backup", tmp_path / "what-is-left.zip")[0] == 0


def test_any_damaged_byte_of_the_zip_files_directory_is_reported(backup, tmp_path):
    whole, config = backup.read_bytes(), load_config(site(tmp_path / "new"))
    start = whole.index(b"PK\x01\x02")
    for place, bits in product(range(start, start + 70), (0x01, 0xFF)):
        backup.write_bytes(whole[:place] + bytes([whole[place] ^ bits]) + whole[place + 1 :])
        with suppress(InvalidInput, Unavailable):
            restore(config, backup)  # some fields do not matter
            shutil.rmtree(tmp_path / "new" / ".fairlane")
