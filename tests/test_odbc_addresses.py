import traceback
from urllib.parse import quote, quote_plus

import pyodbc
import pytest
import sqlalchemy
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from tds import Endpoint

from ridethrough import SetupError, UsageError
from ridethrough.drivers.odbc.address import parse_address
from ridethrough.drivers.odbc.spellings import read_odbc
from ridethrough.engine.ports import Wanted

MICROSOFT = "ODBC Driver 18 for SQL Server"
OURS = {"ConnectRetryCount": "0", "MultiSubnetFailover": "Yes"}


@pytest.fixture
def installed(monkeypatch):
    names = ["PostgreSQL Unicode", "FreeTDS", MICROSOFT, "ODBC Driver 13.1 for SQL Server"]
    monkeypatch.setattr(pyodbc, "drivers", lambda: names)
    monkeypatch.setattr(pyodbc, "dataSources", lambda: {"Sales": MICROSOFT})
    return names


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    with Endpoint(tmp_path_factory.mktemp("tds") / "rows") as endpoint:
        yield endpoint


def keywords(address):
    return read_odbc(parse_address(address).connection_string)


def braced(value):
    return "{" + value.replace("}", "}}") + "}"


def spellings(password, port):
    odbc = f"Server=127.0.0.1,{port};Database=shop;Encrypt=no;UID=app;PWD={braced(password)}"
    ado = f"Data Source=127.0.0.1,{port};Initial Catalog=shop;Encrypt=False;User ID=app;Password="
    return [
        f"mssql://app:{quote(password, safe='')}@127.0.0.1:{port}/shop?Encrypt=no",
        f"mssql+pyodbc:///?odbc_connect={quote_plus(odbc)}",
        odbc,
        *(ado + mark + password.replace(mark, mark * 2) + mark for mark in "\"'"),
        f"jdbc:sqlserver://127.0.0.1:{port};password={braced(password)};databaseName=shop;user=app;encrypt=false",
    ]


@pytest.mark.parametrize(
    "address",
    [
        "mssql://app:a;b}c@db:1444/shop",
        "\ufeff 'MSSQL+pyodbc://app:a%3Bb%7Dc@db,1444/shop?driver=ODBC+Driver+18+for+SQL+Server'\r\n",
        "mssql://app:a;b}c@db\\main:1444/shop?",
        "mssql://app:a;b}c@db?port=1444&database=shop",
        "mssql:///?odbc_connect=" + quote_plus("SERVER=db,1444;DATABASE=shop;UID=app;PWD={a;b}}c}"),
        "Driver={ODBC Driver 18 for SQL Server};Server=tcp:db,1444;Database=shop;Uid=app;Pwd={a;b}}c};",
        "Server=db;Port=1444;Database=shop;Database=other;UID=app;PWD={a;b}}c}",
        "Server = db, 1444 ;\n Database = shop ;;\n UID = app ;\n PWD = 'a;b}c' ;",
        'Data Source=db,1444;Database=other;Initial Catalog=shop;User Id=app;Password="a;b}c";Pooling=true',
        "jdbc:sqlserver://db:1444;databaseName=shop;user=app;password={a;b}}c};",
        "jdbc:sqlserver://db:1444/shop;user=app;password={a;b}}c}",
        "jdbc:jtds:sqlserver://db:1444/shop;user=app;password={a;b}}c}",
        "jdbc:sqlserver://;serverName=db;portNumber=1444;database=shop;userName=app;password={a;b}}c}",
    ],
)
def test_spellings_of_one_address(installed, address):
    assert keywords(address) == OURS | {
        "Driver": MICROSOFT,
        "Server": "tcp:db,1444",
        "Database": "shop",
        "UID": "app",
        "PWD": "a;b}c",
    }
    assert str(parse_address(address)) == "mssql://app@db:1444/shop"
    assert "a;b" not in repr(parse_address(address))


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("mssql://u:p@db%5Cmain/shop", {"Server": "tcp:db\\main"}),
        ("jdbc:sqlserver://db;instanceName=main", {"Server": "tcp:db\\main"}),
        ("Server=.\\SQLEXPRESS;Integrated Security=SSPI", {"Server": "tcp:localhost\\SQLEXPRESS"}),
        ("mssql://u@tenant:p@[::1]:7/shop", {"Server": "tcp:::1,7", "UID": "u@tenant"}),
        ("mssql://db/shop", {"Trusted_Connection": "Yes"}),
        ("mssql://u:p@sales", {"DSN": "sales", "ConnectRetryCount": "0", "MultiSubnetFailover": None}),
        ("Server=db;User ID=u;Password={literal}", {"PWD": "{literal}"}),
        ("Driver=FreeTDS;Server=db;PWD='literal'", {"PWD": "'literal'"}),
        (
            "Server=db;Authentication='Active Directory Managed Identity'",
            {"Authentication": "ActiveDirectoryMsi"},
        ),
        ("Server=db;MultipleActiveResultSets=True", {"MARS_Connection": "Yes"}),
        ("Server=db;Failover Partner=mirror", {"Failover_Partner": "mirror", "MultiSubnetFailover": None}),
        ("mssql://db/shop?multisubnetfailover=no", {"MultiSubnetFailover": "No"}),
        ("mssql://db/shop?ConnectRetryCount=2&Novel=1", {"ConnectRetryCount": "2", "Novel": "1"}),
        (
            "Driver=FreeTDS;Server=tcp:db,7;Encrypt=yes",
            dict.fromkeys(OURS) | {"Server": "db,7", "Encryption": "require", "TDS_Version": "7.4"},
        ),
    ],
)
def test_what_the_driver_is_given(installed, address, expected):
    assert {key: keywords(address).get(key) for key in expected} == expected


def test_the_settings_that_are_ours(installed):
    address = parse_address("Server=db;Connection Timeout=30;Application Intent=readonly")
    assert (address.connect_timeout, address.wanted) == (30, Wanted.ANY)
    assert "30" not in address.connection_string


def test_the_newest_driver_is_chosen(installed):
    for expected in (MICROSOFT, "ODBC Driver 13.1 for SQL Server", "FreeTDS"):
        assert keywords("mssql://db/shop")["Driver"] == expected
        installed.remove(expected)
    with pytest.raises(SetupError, match="Install Microsoft's"):
        parse_address("mssql://db/shop")
    with pytest.raises(SetupError, match="There are: PostgreSQL Unicode"):
        parse_address("mssql://db/shop?driver=FreeTDS")


@pytest.mark.parametrize(
    ("address", "advice"),
    [
        ("", "neither a URL"),
        ("mssql://app:hunter@2hunter@db/shop", "%40"),
        ("mssql://app:x@hunter/hunter@db/shop", "%40"),
        ("mssql://app:hunter/shop", "%40"),
        ("mssql://app:hunter@a:1,b:2/shop", "listener"),
        ("mssql://app:hunter@db:99999/shop", "65535"),
        ("mssql://app:hunter@db:1/shop?port=2", "two different ports"),
        ("mssql://app:hunter@db", "add /database"),
        ("mssql://db/shop;password=hunter", "key=value&key=value"),
        ("mssql://db/shop?UID=app;PWD=hunter", "joined with &"),
        ("mssql://app:hunter@db/shop?odbc_connect=DSN%3Dsales", "whole address"),
        ("mssql://app:hunter@db/shop?Encrypt=maybe", "Yes, No, Strict"),
        ("mssql://app:hunter%00@db/shop", "NUL"),
        ("mssql://app:hunter@db/shop?a%3BUID=sa", "no ODBC equivalent"),
        ("sqlserver://app:hunter@db/instance", "must look like mssql://"),
        ('Driver=FreeTDS;Server=db;PWD="a;hunter}c"', r"PWD=\{x;y}}z}"),
        ("Driver=FreeTDS;Server=db;PWD={a;hunter}c}", "double each }"),
        ("Server=db;User ID=app;Password={a;hunter}}c}", 'Password="x;y}z"'),
        ("Server=db;User ID=app;Password=a;hunter=2", "needs quoting"),
        ("Driver=FreeTDS;Server=db;Databse=shop;PWD=hunter", "Did you mean Database"),
        ("Server=db;Database=shop PWD=hunter", "semicolons"),
        ("Server=(localdb)\\main;Password=hunter", "over TCP"),
        ("Database=shop;Password=hunter", "The server must be"),
        ("Driver=FreeTDS;Server=db;Authentication=ActiveDirectoryPassword;PWD=hunter", "Entra"),
        ("jdbc:sqlserver://db/shop?password=hunter", ";databaseName=database"),
        ("jdbc:sqlserver://db/shop;databaseName=other;password=hunter", "Database twice"),
        ("jdbc:sqlserver://db;trustStorePassword=hunter", "no ODBC equivalent"),
    ],
)
def test_a_bad_address_gets_advice_and_keeps_its_secret(installed, address, advice):
    with pytest.raises(UsageError, match=advice) as raised:
        parse_address(address)
    assert "hunter" not in "".join(traceback.format_exception(raised.value))


passwords = st.text(st.sampled_from("{};='\" @:/?%&+\\aé€"), min_size=1, max_size=8)


@settings(max_examples=40)
@given(passwords)
@example("a;b}c")
@example("};Database=master;APP={")
def test_any_password_reaches_the_server_in_every_spelling(endpoint, password):
    endpoint.password = password
    try:
        strings = {parse_address(each).connection_string for each in spellings(password, endpoint.port)}
    except UsageError as refusal:
        assert "};" in password and "Upgrade FreeTDS" in str(refusal)
        return
    for string in strings:
        pyodbc.connect(string, autocommit=True).close()
        assert (endpoint.logins[-1].password, endpoint.logins[-1].database) == (password, "shop")


@given(passwords, passwords)
def test_a_url_that_sqlalchemy_writes_means_the_same_here(user, password):
    assume("};" not in user + " " + password)
    url = sqlalchemy.URL.create("mssql+pyodbc", user, password, "db", 7, "shop")
    address = parse_address(url.render_as_string(hide_password=False))
    assert (address.keywords["UID"], address.keywords["PWD"], str(address.endpoint)) == (
        user,
        password,
        "db:7",
    )


@given(
    st.sampled_from(
        ["mssql://app:{}@db/shop", "Server=db;UID=app;PWD={}", "jdbc:sqlserver://db;password={}"]
    ),
    st.lists(st.sampled_from([*"{};='\" @:/?%&,", "hunter"]), max_size=8).map("".join),
)
def test_an_unquoted_password_is_never_shown(template, password):
    try:
        shown = repr(address := parse_address(template.format(password))) + str(address)
    except UsageError as error:
        shown = "".join(traceback.format_exception(error))
    assert "hunter" not in shown


def test_the_intent_is_sent_and_encryption_is_never_silently_dropped(endpoint):
    endpoint.password = "secret"
    url = f"mssql://app:secret@127.0.0.1:{endpoint.port}/shop?"
    pyodbc.connect(parse_address(url + "Encrypt=no&ApplicationIntent=ReadOnly").connection_string).close()
    assert endpoint.logins[-1].read_only_intent
    logins = len(endpoint.logins)
    with pytest.raises(pyodbc.OperationalError):
        pyodbc.connect(parse_address(url + "Encrypt=yes").connection_string)
    assert len(endpoint.logins) == logins
