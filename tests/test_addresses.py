import socket
import threading
import traceback
from urllib.parse import quote

import psycopg
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from support import BRIEF

from ridethrough import Database, RetryExhausted, UsageError
from ridethrough.drivers.psycopg.address import parse_address
from ridethrough.lab import Cluster, Relay
from ridethrough.lab.processes import free_port


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://u:p@a:1,[::1]:2/db",
        "\ufeff postgres://u:p@a:1, [::1]:2/db\r\n",
        "'PostgreSQL+asyncpg://u:p@a:1,[::1]:2/db?'",
        "postgresql+psycopg2://u:p@/db?host=a:1&host=[::1]:2",
        "postgresql://u:p@/db?host=a&host=::1&port=1&port=2",
        "postgresql:///db?host=a,::1&port=1,2&user=u&password=p",
        "host=a,::1 port=1,2 user=u password='p' dbname=db",
    ],
)
def test_spellings_of_one_address(address):
    parsed = parse_address(address)
    assert (str(parsed), parsed.options["password"]) == ("postgresql://u@a:1,[::1]:2/db", "p")


def test_the_environment_and_the_service_file_fill_in(monkeypatch, tmp_path):
    monkeypatch.setenv("PGHOST", "a,b")
    monkeypatch.setenv("PGPORT", "7")
    assert str(parse_address("")) == "postgresql://a:7,b:7/"
    assert str(parse_address("postgresql://c/db")) == "postgresql://c:7/db"
    (services := tmp_path / "services").write_text("[shop]\nhost=d,e\nport=1,2\n")
    monkeypatch.setenv("PGSERVICEFILE", str(services))
    assert str(parse_address("service=shop")) == "postgresql://d:1,e:2/"


@pytest.mark.parametrize(
    ("address", "says"),
    [
        ("oracle://u:hunter2@h/db", "not supported"),
        ("jdbc:postgresql://h/db?password=hunter2", "JDBC"),
        ("DATABASE_URL=postgresql://u:hunter2@h/db", "variable's name"),
        ("postgresql://u:hunter2@h:port/db", "port"),
        ("postgresql://u:hunter2@h:70000/db", "port"),
        ("postgresql://u:hunter2/db", "port"),
        ("postgresql://u:a/hunter2@h/db", "%2F"),
        ("postgresql://u:a?hunter2@h/db", "%3F"),
        ("postgresql://u:%hunter2@h/db", "%25"),
        ("postgresql://u:hunter2@::1/db", "brackets"),
        ("postgresql://u:hunter2@[::1/db", "cannot be read"),
        ("postgresql://u:hunter2@a,,b/db", "stray comma"),
        ("postgresql://u:hunter2@h/db?sslmod=require", "Did you mean sslmode"),
        ("postgresql://u:hunter2@h/db?sslmode=yes", "verify-full"),
        ("postgresql://u:hunter2@h/db?connect_timeout=5s", "whole number"),
        ("postgresql:/u:hunter2@h/db", "cannot be read"),
        ("host=h password=my hunter2", "Quote values"),
        ("host=h password=my hunter2=x", "libpq"),
        ("host=a,b port=1,2,3 password=hunter2", "differ in length"),
        ("postgresql://h/db&password=hunter2", "inside another value"),
        ("user=u;password=hunter2", "inside another value"),
        ("Host=h;Password=hunter2", "cannot be read"),
        ("", "empty"),
        (None, "must be text"),
    ],
)
def test_a_bad_address_is_refused_at_once_without_its_password(address, says):
    with pytest.raises(UsageError, match=says) as raised:
        Database(address)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + str(raised.value.__context__)


@given(st.text("@:/?#%&=, [];'\"\\x1", max_size=6), st.text("@:/?#%&=, [];'\"\\x1", max_size=6))
def test_any_password_is_read_whole_or_kept_secret(before, after):
    password = f"{before}hunter2{after}"
    assert parse_address(f"postgresql://u:{quote(password, safe='')}@h/db").options["password"] == password
    try:
        shown = str(parse_address(f"postgresql://u:{password}@h/db"))
    except UsageError as error:
        shown = str(error)
    assert "hunter2" not in shown


def test_a_dead_or_mute_first_host_is_passed_over(open_db, server, relay):
    relay.silence()
    url = server.url_via(relay, server.primary).replace("@", f"@127.0.0.1:{free_port()},")
    db = open_db(url + "?connect_timeout=1000")
    assert db.fetch_value("SELECT inet_server_port()") == server.primary.port
    assert server.password not in repr(getattr(db, "target", db))


def test_ipv6(open_db, server):
    with Relay(server.primary.port, listen=("::1", free_port())) as relay:
        assert open_db(server.url_via(relay).replace("127.0.0.1", "[::1]")).fetch_value("SELECT 1") == 1


def test_tls_a_socket_folder_and_the_environment(monkeypatch, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "right.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "wrong.pem")
    with Cluster(standbys=0) as cluster:
        pem = cluster.write(
            "tls.pem", authority.issue_cert("localhost").private_key_and_cert_chain_pem.bytes().decode()
        )
        node = cluster.primary
        node.configure(ssl="on", ssl_cert_file=pem, ssl_key_file=pem, unix_socket_directories=cluster.folder)
        node.restart()
        url = cluster.url.replace("127.0.0.1", "localhost") + f"?sslmode=verify-full&sslrootcert={tmp_path}/"
        with Database(url + "right.pem") as db:
            assert db.fetch_value("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()") is True
        with Database(url + "wrong.pem") as db, pytest.raises(psycopg.OperationalError, match="certificate"):
            db.execute("SELECT 1")
        for name, value in {"HOST": cluster.folder, "PORT": node.port, "PASSWORD": cluster.password}.items():
            monkeypatch.setenv(f"PG{name}", str(value))
        monkeypatch.setenv("PGUSER", "postgres")
        with Database() as db:
            assert db.fetch_value("SELECT inet_server_port()") is None


@pytest.mark.parametrize(
    ("old", "new", "code"), [("@", "wrong@", "28P01"), ("/postgres", "/missing", "3D000")]
)
def test_a_hopeless_login_fails_with_the_drivers_error(open_db, server, old, new, code):
    head, _, tail = server.url.rpartition(old)
    with pytest.raises(psycopg.OperationalError) as raised:
        open_db(head + new + tail).execute("SELECT 1")
    assert raised.value.sqlstate == code and server.password not in str(raised.value)


@pytest.mark.parametrize(("code", "error"), [("3D000", psycopg.OperationalError), ("57P03", RetryExhausted)])
def test_the_decision_does_not_depend_on_the_servers_language(open_db, code, error):
    fields = f"SSCHWERWIEGEND\0VFATAL\0C{code}\0MDatenbank »x« fährt hoch\0\0".encode("cp1252")

    def refuse():
        while True:
            try:
                client, _ = listener.accept()
            except OSError:
                return
            with client:
                client.recv(1000)
                client.sendall(b"E" + (len(fields) + 4).to_bytes(4) + fields)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse, daemon=True).start()
        url = f"postgresql://127.0.0.1:{listener.getsockname()[1]}/x?sslmode=disable&gssencmode=disable"
        with pytest.raises(error, match="Datenbank"):
            open_db(url, policy=BRIEF).execute("SELECT 1")
        listener.shutdown(socket.SHUT_RDWR)
