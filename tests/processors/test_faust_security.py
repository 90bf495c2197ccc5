"""librdkafka's security settings, as both runners take them."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from confluent_kafka import Consumer

from fairlane.ingest.log.kafka import connect
from fairlane.processors.runners.faust_security import aiokafka_security
from fairlane.schemas.config import parse_config
from fairlane.schemas.errors import ConfigError
from tests.servers import Certificates


def security(tmp_path, settings):
    return aiokafka_security(parse_config({"log": {"kafka": "unused"} | settings}, tmp_path).log)


def test_security_settings_reach_faust(tmp_path):
    sasl = {"mechanism": "SCRAM-SHA-512", "username": "u", "password": "p"}
    found = security(tmp_path, {"security.protocol": "sasl_ssl", "sasl": sasl})
    assert found["security_protocol"] == "SASL_SSL"
    assert found["sasl_mechanism"] == "SCRAM-SHA-512"
    assert (found["sasl_plain_username"], found["sasl_plain_password"]) == ("u", "p")
    assert found["ssl_context"].check_hostname
    assert not found["ssl_context"].verify_flags & ssl.VERIFY_X509_STRICT


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"security.protocol": "ssl", "ssl.keystore.password": "hunter2"}, "ssl.keystore.password"),
        ({"security.protocol": "sasl_ssl", "sasl.mechanism": "OAUTHBEARER"}, "--runner direct"),
        ({"security.protocol": "ssl", "ssl.ca.location": "absent.pem"}, "cannot load"),
    ],
)
def test_security_settings_that_faust_cannot_use_are_refused(tmp_path, settings, named):
    with pytest.raises(ConfigError, match=named) as raised:
        security(tmp_path, settings)
    assert "hunter2" not in str(raised.value)


def test_relative_tls_files_start_at_the_configurations_folder(tmp_path):
    ca = Certificates(tmp_path / "tls").ca
    settings = {"security.protocol": "ssl", "ssl.ca.location": str(ca.relative_to(tmp_path))}
    assert len(security(tmp_path, settings)["ssl_context"].get_ca_certs()) == 1


@pytest.mark.parametrize("settings", [{}, {"sasl.mechanism": "GSSAPI"}])
def test_kerberos_is_refused(tmp_path, settings):
    with pytest.raises(ConfigError, match="only PLAIN"):
        security(tmp_path, {"security.protocol": "sasl_ssl"} | settings)


def test_probe_means_the_systems_authorities(tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(Certificates(tmp_path / "tls").ca))
    found = security(tmp_path, {"security.protocol": "ssl", "ssl.ca.location": "probe"})
    assert len(found["ssl_context"].get_ca_certs()) == 1
    assert found["ssl_context"].verify_mode == ssl.CERT_REQUIRED


@pytest.fixture
def tls_server(tmp_path):
    """Its address, and what its first client sends. Its authority is in the folder `trusted`."""
    certificates = Certificates(tmp_path / "tls")
    certificates.ca_folder(tmp_path / "trusted")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates.bundle)

    def receive():
        with context.wrap_socket(listener.accept()[0], server_side=True) as client:
            return client.recv(1_000)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(30)
        yield listener.getsockname(), pool.submit(receive)


FOLDER = {"security.protocol": "ssl", "ssl.ca.location": "trusted"}


def direct_client(tmp_path, broker, settings):
    config = parse_config({"log": {"kafka": "{}:{}".format(*broker)} | settings}, tmp_path)
    return closing(connect(Consumer, config, {"group.id": "g"}))


def test_faust_trusts_a_folder_of_authorities(tmp_path, tls_server):
    address, received = tls_server
    context = security(tmp_path, FOLDER)["ssl_context"]
    with context.wrap_socket(socket.create_connection(address), server_hostname=address[0]) as tls:
        tls.sendall(b"hello")
        assert received.result() == b"hello"


def test_the_direct_runner_trusts_a_folder_of_authorities(tmp_path, tls_server):
    address, received = tls_server
    with direct_client(tmp_path, address, FOLDER):
        assert b"fairlane" in received.result()


def test_a_token_is_asked_of_an_issuer_with_a_private_authority(tmp_path, tls_server):
    address, received = tls_server
    url = "https://{}:{}/token".format(*address)
    oidc = {"method": "oidc", "client.id": "a", "client.secret": "b", "token.endpoint.url": url}
    sasl = {"mechanism": "OAUTHBEARER", "oauthbearer": oidc}
    settings = {"security.protocol": "sasl_ssl", "sasl": sasl, "https.ca.location": "tls/ca.pem"}
    with (
        socket.create_server(("127.0.0.1", 0)) as broker,
        direct_client(tmp_path, broker.getsockname(), settings),
    ):
        assert received.result().startswith(b"POST /token")


def test_faust_takes_a_file_that_names_the_authority_of_an_issuer(tmp_path):
    assert security(tmp_path, {"https.ca.location": "probe"}) == {"security_protocol": "PLAINTEXT"}
