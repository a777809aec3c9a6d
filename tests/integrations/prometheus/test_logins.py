"""The keys for Prometheus's login and headers."""

import pytest

from gpuplan.config.connections import PrometheusSettings
from gpuplan.config.documents import validate
from gpuplan.model.errors import InputError

SECRET = "hunter2!"


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ({"headers": {"Authorization": f"Bearer {SECRET}"}}, "headers_env"),
        ({"headers": {"X-API-Key": SECRET}}, "headers_env"),
        ({"headers": f"Authorization: {SECRET}"}, "names and values"),
        ({"headers": {f"Authorization: {SECRET}": ""}}, "a header's name"),
        ({"headers": {"X-Scope-OrgID": f"ml\r\nCookie: {SECRET}"}}, "one line"),
        ({"headers": {"X-Org": "ml"}, "headers_env": {"x-org": "ORG"}}, "keep one"),
        ({"headers_env": {"X-Api-Key": SECRET}}, "must name an environment variable"),
        ({"username": "me", "password": SECRET}, "password_env"),
        ({"username": "me", "password_env": SECRET}, "must name an environment variable"),
        ({"username": f"me:{SECRET}", "password_env": "PASSWORD"}, "colon"),
        ({"username": "me"}, "both username and password_env"),
        ({"username": "me", "password_env": "PASSWORD", "token_env": "TOKEN"}, "two logins"),
        ({"token_env": "TOKEN", "headers_env": {"authorization": "LOGIN"}}, "two logins"),
    ],
)
def test_a_wrong_login_is_refused_and_its_secret_is_not_repeated(given, fix):
    with pytest.raises(InputError, match=fix) as refusal:
        validate(PrometheusSettings, {"url": "http://127.0.0.1", **given}, "file")
    assert SECRET not in str(refusal.value)
