"""The commands that end by themselves, and Admin beneath them."""

import json
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

import fairlane
from fairlane import Admin, Refused, Unavailable
from fairlane._cli import main, publishing
from fairlane._doctor import judge_clock
from fairlane.ingest.log import open_log
from fairlane.ingest.log.seam import Entry
from fairlane.runtime.config import load_config
from fairlane.schemas.routes import Topic
from tests.servers import free_port
from tests.support.rig import copying_stalled
from tests.support.running_service import Site, serving, until

HOSTILE = "[bold]:smile:\x1b[2J\x9b\u202e[/x]"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("cli")) as site:
        yield site


def lines(count, **fields):
    return "".join(
        json.dumps({"account": "filed", "function": "f", "id": str(n)} | fields) + "\n"
        for n in range(count)
    )


def logged(site, lane):
    with closing(open_log(load_config(site.config))) as log:
        topic = Topic("free", lane)
        log.create([topic])
        records = (r for n in range(log.describe(topic).partitions) for r in log.read(topic, n, 0))
        return [event["id"] for record in records for event in json.loads(record.value)]


def test_importing_loads_no_server_library():
    code = "import sys, fairlane, fairlane._cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"faust", "fdb", "aiohttp", "lmdb", "confluent_kafka", "redis", "rich"}
    assert "fairlane" in loaded and not heavy & set(loaded)
    assert all(hasattr(fairlane, name) for name in fairlane.__all__)


def test_every_command_takes_config_and_those_that_report_take_json():
    for name, command in main.commands.items():
        options = {option for parameter in command.params for option in parameter.opts}
        assert "--config" in options
        assert ("--json" in options) == (name not in ("dev", "outbox", "process", "serve", "work"))


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("publish missing.csv", 2, "cannot read"),
        ("explain nobody f 1", 1, "nobody"),
        ("status nobody", 1, "nobody"),
        ("status \udcff", 2, "UTF-8"),
        ("cancel \udcff f 1", 2, "surrogate"),
        ("move acme --to prro", 2, "`pro`"),
        ("configure acme", 2, "needs a setting"),
        ("configure acme --weight nan", 2, "`weight`"),
        ("configure acme --ordered", 2, "`ordered`"),
        ("configure acme --throttle fast", 2, "100/1m"),
        ("configure acme --weight 2 --unset weight", 2, "both"),
        ("reschedule acme f 1 --at 2030-01-01T00:00:00", 2, "zone"),
        ("reschedule acme f 1 --delay soon", 2, "30s"),
        ("dead discard acme", 2, "--all"),
        ("dead list --since 1h", 2, "only for redrive and discard"),
        ("search --state failed", 2, "`dead`"),
        ("signal acme f 1 go --data yes", 2, "double quotes"),
        ("schedule acme f 1 --every 1m --data yes", 2, "double quotes"),
        ("snapshot --database fre", 2, "`free`"),
        ("replay --into fre", 2, "`free`"),
        ("process --database fre", 2, "`free`"),
        ("serve --role dequeue,admn", 2, "`admin`"),
        ("serve --listen 7480", 2, "HOST:PORT"),
        ("serve", 1, "cannot listen"),
        ("work app", 2, "MODULE:NAME"),
        ("work no_such.module:executor", 2, "no module"),
        ("work json:loads", 2, "unknown Executor"),
        ("status --config missing.toml", 2, "missing.toml"),
    ],
)
def test_a_failure_is_one_clear_message(site, line, status, words, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("sys.path", list(sys.path))
    result = site.run(*line.split())
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr


def test_a_bad_line_stops_the_whole_file_unless_skipped(tmp_path):
    site = Site(tmp_path)
    text = lines(2) + "{oops\n" + lines(1, tier="gold")
    result = site.run("publish", "-", input=text)
    assert result.exit_code == 2
    assert "line 3: not JSON" in result.stderr and "line 4: `tier`" in result.stderr
    assert logged(site, "events") == []
    result = site.run("publish", "-", "--skip-invalid", "--json", input=text)
    assert json.loads(result.stdout) == {"published": 2, "skipped": 2, "bulk": False}
    assert logged(site, "events") == ["0", "1"]


@pytest.mark.parametrize(
    ("flags", "accounts", "last", "lane"),
    [
        ([], 1, {}, "events"),
        (["--bulk"], 1, {}, "bulk"),
        ([], 100, {}, "events"),
        (["--no-bulk"], 100, {}, "events"),
        ([], 100, {"key": "k"}, "events"),
    ],
)
def test_a_file_takes_the_bulk_lane_only_when_asked(
    tmp_path, monkeypatch, flags, accounts, last, lane
):
    monkeypatch.setattr(publishing, "_CHUNK_EVENTS", 300)
    site = Site(tmp_path)
    text = "".join(lines(1000 // accounts, account=f"a{n}") for n in range(accounts))
    result = site.run("publish", "-", *flags, input=text + lines(1, **last))
    assert result.stdout == "Published 1,001 events.\n"
    assert len(logged(site, lane)) == len(logged(site, "events") + logged(site, "bulk")) == 1001


def test_embedded_commands_need_no_service(tmp_path):
    site = Site(tmp_path)
    assert site.report("pause", "acme") == {"published": 1}
    assert [d["lag"]["events"] for d in site.report("status")["databases"]] == [1, 0]
    assert site.report("check")["ok"] and site.report("doctor")["ok"]
    result = site.run("move", "acme", "--to", "pro", "--wait", "--timeout", "0.1")
    assert result.exit_code == 1 and "processor" in result.stderr


def test_other_configurations_need_the_service(tmp_path):
    site = Site(tmp_path, databases={"pro": {"cluster_file": "pro.cluster"}})
    with Admin(site.config) as admin, pytest.raises(Unavailable, match="fairlane serve"):
        admin.status()
    result = site.run("doctor")
    assert result.exit_code == 1 and "pro.cluster does not exist" in result.stdout


def test_settings_pauses_and_an_items_fate(site):
    def account():
        return site.report("status", "tuned")

    site.enqueue("tuned", "tune", "1")
    site.report("configure", "tuned", "--weight", 3, "--throttle", "100/m,5", "--concurrency", 2)
    site.report("configure", "tuned", "--function", "tune", "--backoff", "5s,10m")
    site.report("configure", "tuned", "--unset", "concurrency")
    site.report("pause", "tuned")
    until(lambda: account()["paused"])
    throttle = {"limit": 100, "period": 60, "burst": 5}
    assert account()["settings"] == {"weight": 3, "throttle": throttle, "paused": True}
    assert site.report("explain", "tuned", "tune", "1")["reason"] == "paused"
    site.report("resume", "tuned")
    site.report("reschedule", "tuned", "tune", "1", "--delay", "2h")
    until(lambda: site.item("tuned", "tune", "1")["reason"] == "not_due")
    assert not account()["paused"]
    site.report("cancel", "tuned", "tune", "1")
    until(lambda: site.item("tuned", "tune", "1")["state"] == "cancelled")


def test_dead_letters_are_listed_redriven_and_discarded(site):
    for id in "123":
        site.enqueue("doomed", "doom", id)
    for _ in "123":
        result = {"token": site.lease("doom")[0]["token"], "outcome": "fail", "fatal": True}
        site.post("/v1/results", {"results": [result | {"error": HOSTILE}]})
    assert [letter["error"] for letter in site.report("dead")["dead"]] == [HOSTILE] * 3
    assert "\x1b" not in site.run("dead", "list", "doomed").stdout
    assert site.report("dead", "redrive", "doomed", "doom", "2") == {"published": 1}
    assert site.lease("doom")[0]["id"] == "2"
    assert "is running" in site.run("dead", "redrive", "doomed", "doom", "2").stderr
    assert site.report("dead", "discard", "doomed", "--all") == {"published": 2}
    until(lambda: site.run("dead").stdout == "No dead letters.\n")


def test_redriving_all_ends_although_letters_die_again(site, monkeypatch):
    def die(count):
        for _ in range(count):
            result = {"token": site.lease("again")[0]["token"], "outcome": "fail", "fatal": True}
            site.post("/v1/results", {"results": [result]})

    def publish_and_die(self, kind, letters):
        publish(self, kind, letters)
        die(len(letters))

    for id in "123":
        site.enqueue("relapse", "again", id)
    die(3)
    publish = Admin._publish
    monkeypatch.setattr(Admin, "_publish", publish_and_die)
    monkeypatch.setattr("fairlane._admin.matching.MAX_PAGE", 2)
    assert site.report("dead", "redrive", "relapse", "--all") == {"published": 3}


def test_users_text_is_shown_as_text(site):
    site.enqueue(HOSTILE, HOSTILE, HOSTILE, key=HOSTILE)
    with closing(open_log(load_config(site.config))) as log:
        log.append([Entry(Topic("free", "events"), "a", HOSTILE.encode())])
    until(lambda: site.report("rejected")["rejected"])
    for line in (["accounts"], ["status", HOSTILE], ["explain", *[HOSTILE] * 3], ["rejected"]):
        text, as_json = site.run(*line).stdout, site.run(*line, "--json").stdout
        assert r"[bold]:smile:\x1b[2J\x9b\u202e[/x]" in text
        assert (text + as_json).replace("\n", "").isprintable()
    for line in (["status", HOSTILE + "?"], ["status", "extra", HOSTILE]):
        assert "\\x1b" in site.run(*line).stderr


def test_a_move_is_awaited_and_says_what_it_waits_for(site):
    site.enqueue("mover", "slow", "1")
    (lease,) = site.lease("slow", ttl=600)
    reasons = []

    def progress(status, message):
        if status and status.step == "copying":
            reasons.append(status.waiting_for)
            stall.close()

    with Admin(site.config) as admin, ExitStack() as stall:
        stall.enter_context(copying_stalled())
        admin.move("mover", "pro", wait=True, timeout=30, progress=progress)
    assert reasons[0] in ("mover", "metadata")
    reply = site.post("/v1/results", {"results": [{"token": lease["token"], "outcome": "release"}]})
    assert reply.json()["results"] == [{"status": "ok"}]
    moved = site.report("move", "mover", "--to", "free-2", "--wait", "--timeout", 30)
    assert (moved["shard"], moved["queued"], moved["move"]) == ("free-2", 1, None)


def test_the_wait_for_a_move_ends_when_a_later_move_replaces_it(site):
    site.enqueue("turncoat", "held", "1")
    with Admin(site.config) as admin, ExitStack() as stall:
        stall.enter_context(copying_stalled())
        first = admin.account("turncoat").shard

        def progress(status, message):
            if status and status.step == "copying" and status.to.startswith("pro"):
                admin.move("turncoat", first)
                site.enqueue("turncoat", "held", "2")  # once it is stored, so is the second move
                stall.close()

        with pytest.raises(Refused, match=f"a later move replaced this one; it ended on {first}"):
            admin.move("turncoat", "pro", wait=True, timeout=30, progress=progress)


def test_the_other_reports_print(site):
    site.enqueue("replayed", "f", "1", tier="pro")
    for line, words in (
        ("init", "ready"),
        ("status", "free-3"),
        ("check --repair", "0 problems"),
        ("rebalance --window 0.01", "pro-1"),
        ("snapshot", "of pro"),
        ("replay --into free --from pro --account replayed", "1 account into free"),
        ("schema", "Enqueue"),
        ("doctor", "clock is within"),
    ):
        result = site.run(*line.split())
        assert result.exit_code == 0 and words in result.stdout, result.output


def test_doctor_names_a_bad_configuration_and_keeps_secrets(tmp_path):
    site = Site(tmp_path)
    site.config.write_text("dedup_window = 1")
    result = site.run("doctor")
    assert result.exit_code == 1 and "`dedupe_window`" in result.stdout
    site = Site(tmp_path, cache={"redis": f"redis://:hush@127.0.0.1:{free_port()}"})
    result = site.run("doctor")
    assert result.exit_code == 0 and "without Redis" in result.stdout
    assert "hush" not in result.output


def test_a_slow_answer_is_not_taken_for_skew():
    assert judge_clock("its", 105, 100, 110)[0] == "ok"
    assert "3.0 s ahead" in judge_clock("its", 113, 100, 110)[1]
    assert "2.0 s behind" in judge_clock("its", 98, 100, 110)[1]
