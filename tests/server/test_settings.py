import dataclasses
import re
import socket
import subprocess

import pytest

from nnhal.client import embedded
from nnhal.hal import HalError
from nnhal.server.settings import Settings, SettingsError, flag
from tests.data import ROOT
from tests.servers import NNHAL


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"log_level": "loud"}, "--log-level takes one of debug, info, warning, error, got 'loud'"),
        ({"stuck_timeout": 0}, "--stuck-timeout takes a number above 0"),
        ({"idle_timeout": float("nan")}, "--idle-timeout takes a number above 0"),
        ({"threads": -1}, "--threads takes a whole number from 0"),
        ({"max_queued": 1.5}, "--max-queued takes a whole number above 0"),
        ({"model": "a=b.tflite"}, "--model takes a list of strings"),
        ({"listen": 50051}, "--listen takes a str"),
        ({"tls_cert": "cert.pem"}, "--tls-cert and --tls-key go together"),
        ({"tls_client_ca": "ca.pem"}, "--tls-client-ca needs --tls-cert"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        Settings(**settings)


def test_embedded_reports_a_bad_setting():
    with pytest.raises(HalError, match="--prepare-timeout takes"):
        embedded(prepare_timeout=0)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--fence-timeout=0", "--fence-timeout takes"),
        ("--tokens=missing", "cannot use missing"),
        ("--metrics-listen={taken}", "Address already in use"),
    ],
)
def test_serve_explains_why_it_cannot_start(argument, message, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [NNHAL, "serve", "--listen=127.0.0.1:0", argument.format(taken=taken.getsockname()[1])]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=60)
    assert result.returncode
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_every_setting_is_documented_once_with_its_default():
    pages = "".join((ROOT / "docs" / page).read_text() for page in ("limits.md", "operations.md"))
    rows = re.findall(r"^\| `(--[a-z-]+)` \| ([^|]*?) ?\|", pages, re.MULTILINE)
    assert sorted(name for name, _ in rows) == sorted(
        flag(each.name) for each in dataclasses.fields(Settings)
    )
    for field in dataclasses.fields(Settings):
        if field.type in (int, float):
            assert float(dict(rows)[flag(field.name)].replace(",", "")) == field.default, field.name
