"""`joulefl provision`, and what is said of credentials and addresses that cannot work."""

import shutil

import pytest
from cryptography import x509
from typer.testing import CliRunner

from joulefl.cli import app
from joulefl.core.connection import split_address
from joulefl.core.credentials import SERVER, load_credentials
from joulefl.core.errors import InputError
from joulefl.server.security.authority import Authority
from joulefl.server.security.provision import provision

NAMES = ("a", "b")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.pem")}


def hosts_of(folder):
    extensions = x509.load_pem_x509_certificate(load_credentials(folder).certificate).extensions
    return [str(name.value) for name in extensions.get_extension_for_class(x509.SubjectAlternativeName).value]


@pytest.mark.parametrize("typed", ["Hub.local 10.0.0.2", "hub.local --host 10.0.0.2", "hub.local,10.0.0.2"])
def test_hosts_as_people_type_them(tmp_path, typed):
    arguments = ["provision", "mnist", "--host", *typed.split(), "--out", str(tmp_path)]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert hosts_of(tmp_path / "server") == hosts_of(tmp_path / "emulator") == ["hub.local", "10.0.0.2"]
    assert load_credentials(tmp_path / "devices" / "device-9", "device").name == "device-9"


def test_keys_are_private_and_a_device_gets_no_other(tmp_path):
    provision(tmp_path, NAMES)
    assert {path.stat().st_mode & 0o077 for path in contents(tmp_path)} == {0}
    assert sorted(path.name for path in (tmp_path / "devices" / "a").iterdir()) == [
        "ca.pem",
        "cert.pem",
        "key.pem",
    ]


def test_running_it_again_keeps_what_exists_and_adds_what_is_missing(tmp_path):
    provision(tmp_path, NAMES, ["hub"])
    before = contents(tmp_path)
    provision(tmp_path, (*NAMES, "c"))
    assert before.items() < contents(tmp_path).items()
    devices = contents(tmp_path / "devices")
    provision(tmp_path, NAMES, ["::1"])
    assert hosts_of(tmp_path / "server") == ["hub", "::1"]
    assert contents(tmp_path / "devices") == devices


def test_a_revoked_name_stays_revoked_until_it_is_added(tmp_path):
    provision(tmp_path, NAMES)
    register = Authority(tmp_path / "server").register
    first = register()
    provision(tmp_path, NAMES, revoke=["a"])
    provision(tmp_path, NAMES)
    assert register()["a"]["fingerprint"] is None
    provision(tmp_path, NAMES, add=["a"])
    assert register()["a"]["fingerprint"] not in (None, first["a"]["fingerprint"])
    assert register()["b"] == first["b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hosts": ["hub:8080"]}, "no port"),
        ({"hosts": ["0.0.0.0"]}, "devices will dial"),
        ({"add": ["z"]}, "no such device"),
        ({"revoke": ["a"]}, "authority is missing"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        provision(tmp_path, NAMES, **options)
    assert not list(tmp_path.iterdir())


def test_the_wrong_folder_or_mixed_files_are_named(tmp_path):
    provision(tmp_path, NAMES)
    a, b = (tmp_path / "devices" / name for name in NAMES)
    with pytest.raises(InputError, match="DIR/devices/NAME"):
        load_credentials(tmp_path)
    with pytest.raises(InputError, match="credentials of a, not of a joulefl server"):
        load_credentials(a, SERVER)
    shutil.copy(b / "key.pem", a)
    with pytest.raises(InputError, match="different folders"):
        load_credentials(a)


@pytest.mark.parametrize(
    "address", ["hub", "hub:0", "hub:99999", ":80", "http://hub:80", "::1:80", "a..b:80"]
)
def test_a_bad_address_is_refused(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        split_address(address)
    assert split_address("[::1]:80") == ("::1", 80)
