"""librdkafka's security settings, as the faust runner takes them."""

import ssl

import pytest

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
