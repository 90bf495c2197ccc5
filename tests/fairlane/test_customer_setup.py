"""What is refused when a customer's token is set up or made."""

import pytest

from fairlane import Admin, ConfigError, InvalidInput
from fairlane.schemas.config import parse_config
from tests.fairlane.test_customers import ORIGIN, SERVER


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"account": ""}, "account"),
        ({"account": 7}, "account"),
        ({"ttl": 0}, "ttl"),
        ({"publish": "f"}, "publish"),
        ({"publish": [f"function-{n}" for n in range(1000)]}, "publish"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, wrong, named):
    admin = Admin(parse_config({"server": SERVER}, tmp_path))
    with pytest.raises(InvalidInput, match=f"`{named}`"):
        admin.token(**{"account": "a", "ttl": 1} | wrong)


@pytest.mark.parametrize(
    ("server", "words"),
    [
        ({}, "needs `server.signing_key`"),
        ({"signing_key": "short"}, "at least 32"),
        ({"origins": [ORIGIN]}, "needs `signing_key`"),
        *(
            (SERVER | {"origins": [each]}, "as a browser sends it")
            for each in ("*", "null", f"{ORIGIN}/", f"{ORIGIN}:443", "app.example.com")
        ),
    ],
)
def test_a_bad_configuration_is_named(tmp_path, server, words):
    with pytest.raises(ConfigError, match=words):
        Admin(parse_config({"server": server}, tmp_path)).token("acme", ttl=60)
