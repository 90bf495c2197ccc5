"""What a parallel run relies on: one server for all workers, a true report, and separate ports."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import free_port
from tests.support.running_service import until

ROOT = Path(__file__).parents[2]

# Redis stands in for the shared servers, since it starts at once.
SHARING = r"""
import logging, pathlib, time
import pytest, redis
from tests.conftest import _KEEPER, _shared
from tests.servers import Redis

def test_it(pytestconfig, worker_id, engine):
    server = _shared(pytestconfig, Redis)
    assert redis.Redis("127.0.0.1", server.port).ping()
    with pytest.raises(AttributeError, match="own_server"):
        server.kill()
    logging.error("half a character, which a worker must still report: \udc80")
    pathlib.Path(f"{worker_id}.keeper").symlink_to(pytestconfig.stash[_KEEPER])
    pathlib.Path(f"{worker_id}.{server.port}.port").touch()
    while not pathlib.Path("finish").exists():
        time.sleep(0.02)
"""


def refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize("killed", [False, True])
def test_workers_share_a_server_that_ends_with_the_run(killed, redis_server, tmp_path):
    if killed and redis_server.in_container:
        pytest.skip("testcontainers removes containers in its own time")
    for number in range(2):
        (tmp_path / f"test_{number}.py").write_text(SHARING)
    line = "-m pytest -p tests.conftest -n 2 --dist loadfile -k lmdb --basetemp temp"
    with subprocess.Popen(
        [sys.executable, *line.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        text=True,
    ) as run:
        try:
            until(lambda: len(list(tmp_path.glob("*.port"))) == 2, 120)
            (port,) = {int(each.name.split(".")[1]) for each in tmp_path.glob("*.port")}
            assert not refuses(port)
            if killed:
                run.kill()
        finally:
            (tmp_path / "finish").touch()
        report = " ".join(run.communicate()[0].split())
    until(lambda: refuses(port))
    folder = (tmp_path / "gw0.keeper").readlink().parent
    if killed:
        shutil.rmtree(folder)
    else:
        assert not folder.exists()
        assert "2 passed" in report
        for line in ("LMDB tested", "Redis tested", "Kafka not asked for"):
            assert line in report


def test_another_process_is_not_given_a_port_on_which_nothing_listens_yet():
    program = """if True:
        import sys
        from tests.servers import base
        base._untried_ports.append(int(sys.argv[1]))
        print(base.free_port())
    """
    ours = free_port()
    theirs = subprocess.check_output([sys.executable, "-c", program, str(ours)], cwd=ROOT)
    assert int(theirs) != ours
