"""Each way of signing in to the three brokers that the chaos run does not use."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from confluent_kafka.admin import ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion

from tests.servers import KafkaCluster
from tests.support.deployment import FULL, Deployment

pytestmark = pytest.mark.skipif(not FULL, reason="takes minutes")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with KafkaCluster(tmp_path_factory.mktemp("brokers")) as cluster:
        admin, password = cluster.admin(), cluster.passwords["admin"].encode()
        for mechanism in (ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512):
            secret = UserScramCredentialUpsertion(
                "admin", ScramCredentialInfo(mechanism, 4096), password
            )
            admin.alter_user_scram_credentials([secret])["admin"].result()
        yield cluster


@pytest.mark.parametrize("way", ["SCRAM-SHA-256", "SCRAM-SHA-512", "certificate"])
def test_an_item_runs_through_faust_on_secured_brokers(cluster, tmp_path, namespace, way):
    log = {"kafka": cluster.address} | cluster.security() | {"sasl.mechanism": way}
    if way == "certificate":
        tls = cluster.certificates
        log = {"kafka": cluster.certified_address, "security.protocol": "ssl"}
        files = {"ca": tls.ca_folder(tmp_path / "trusted"), "certificate": tls.cert, "key": tls.key}
        log |= {f"ssl.{name}.location": str(file) for name, file in files.items()}
    brokers = SimpleNamespace(address=log["kafka"])
    with Deployment(tmp_path, kafka=brokers, namespace=namespace, log=log) as site:
        site.spawn("dev", "--runner", "faust", url=site.url)
        site.work()
        site.publish([{"account": "acme", "function": "f", "id": "1"}])
        assert [run.id for run in site.until(lambda: site.runs("end"))] == ["1"]


class TokenIssuer(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        parts = ({"alg": "none"}, {"sub": "admin", "exp": int(time.time()) + 3600})
        encoded = (base64.urlsafe_b64encode(json.dumps(each).encode()) for each in parts)
        token = "".join(each.decode().rstrip("=") + "." for each in encoded)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"access_token": token}).encode())


@pytest.fixture
def token_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), TokenIssuer) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/token"
        server.shutdown()


def test_an_item_runs_through_the_direct_runner_with_oauth(cluster, tmp_path, namespace, token_url):
    oidc = {"method": "oidc", "client.id": "a", "client.secret": "b"}
    log = {f"sasl.oauthbearer.{name}": value for name, value in oidc.items()}
    log |= {"sasl.mechanism": "OAUTHBEARER", "sasl.oauthbearer.token.endpoint.url": token_url}
    with Deployment(tmp_path, kafka=cluster, namespace=namespace, log=log) as site:
        site.spawn("dev", "--runner", "direct", url=site.url)
        site.work()
        site.publish([{"account": "acme", "function": "f", "id": "1"}])
        assert [run.id for run in site.until(lambda: site.runs("end"))] == ["1"]


def test_a_wrong_password_is_named(cluster, tmp_path):
    with Deployment(tmp_path, kafka=cluster, log={"sasl.password": "wrong"}) as site:
        assert "Invalid username or password" in site.run("doctor", status=1)
