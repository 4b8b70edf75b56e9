"""What MySQL's statements and addresses are taken to mean, and the names that we use of its drivers."""

import asyncio
from urllib.parse import quote

import aiomysql
import pymysql
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pymysql.converters import escape_string
from support import MySQLdb

import ridethrough
from ridethrough.dialects.mysql.text import read_course
from ridethrough.drivers.registry import open_driver

FLAGS = ("writes", "is_query", "is_script", "controls_transaction", "commits", "may_commit", "session_state")


@pytest.mark.parametrize(
    ("sql", "flags"),
    [
        ("(SELECT 1) UNION (SELECT 'commit; drop') # ; delete", "is_query"),
        ("SELECT * FROM t FOR UPDATE", "writes"),
        ("SELECT 1--1; DELETE FROM t", "writes is_script"),
        ("/*!40101 SET NAMES utf8 */", "session_state"),
        ("/*!50000 DROP TABLE t */", "writes commits"),
        ("SET @a = 1", ""),
        ("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", ""),
        ("SET @@session.autocommit=1", "controls_transaction session_state"),
        ("SET STATEMENT max_statement_time = 1 FOR DELETE FROM t", "writes"),
        ("CREATE TEMPORARY TABLE t (a int)", "writes session_state"),
        ("DROP TEMPORARY TABLE t", "writes"),
        ("CREATE DEFINER=`a`@`%` PROCEDURE p() BEGIN SET a = 1; COMMIT; END", "writes commits"),
        ("BEGIN NOT ATOMIC DELETE FROM t; COMMIT; END", "writes may_commit"),
        ("LOCK TABLES t WRITE", "writes controls_transaction"),
        ("ROLLBACK TO SAVEPOINT a", ""),
        ("ANALYZE TABLE t", "writes commits"),
        ("call p()", "writes may_commit"),
    ],
)
def test_a_statement(sql, flags):
    text = read_course(sql.encode()).text
    assert {flag for flag in FLAGS if getattr(text, flag)} == set(flags.split())


@given(st.text(), st.text(min_size=1, max_size=30).filter(lambda name: "%" not in name))
def test_quoted_text_is_never_code_and_a_quoted_name_is_found(value, name):
    sql = f"SELECT '{escape_string(value)}' FROM `{name.replace('`', '``')}`"
    text = read_course(sql.encode()).text
    assert text.is_query and text.names == {"SELECT", "FROM", name}


@pytest.mark.parametrize(
    ("address", "means"),
    [
        ("mysql://u:p@a:1,b/shop", "mysql://u@a:1,b:3306/shop"),
        (' "MySQL+PyMySQL://u:p@ss@[::1]:1, b:2/shop/?ssl-mode=REQUIRED"\r\n', "mysql://u@[::1]:1,b:2/shop"),
        ("mariadb://u@/shop?host=a:1&host=b:2&sslmode=disable", "mariadb://u@a:1,b:2/shop"),
        ("mysql://u@localhost/shop?unix_socket=/run/m.sock", "mysql://u@%2Frun%2Fm.sock:3306/shop"),
    ],
)
def test_an_address(address, means):
    assert str(open_driver(address).address) == means


@given(st.text(min_size=1))
def test_an_escaped_password_arrives_whole_and_is_never_shown(password):
    address = open_driver(f"mysql://u:{quote(password, safe='')}@h/db").address
    assert address.options["password"] == password and str(address) == "mysql://u@h:3306/db"


@pytest.mark.parametrize(
    ("address", "remedy"),
    [
        ("jdbc:mysql://h/db?password=hunter2", "jdbc"),
        ("mysql://u:hunter2/x@h/db", "%2F"),
        ("mysql://u:hunter2%@h/db", "%25"),
        ("mysql://u:hunter2@h/db?chrset=utf8", "charset"),
        ("mysql://u@h/db?charset=utf8;password=hunter2", "joined with &"),
        ("mysql+mysqlconnector://u:hunter2@h/db", "pymysql"),
        ("mysql://u:hunter2@h:port/db", "port"),
        ("mysql://u:hunter2@h/db?ssl_mode=on", "verify_ca"),
        ("mysql://u:hunter2@h/db?ssl_ca=/no/such.pem", "ssl_ca"),
    ],
)
def test_a_bad_address_is_refused_at_once_without_its_password(address, remedy):
    with pytest.raises(ValueError, match=remedy) as raised:
        ridethrough.Database(address)
    assert "hunter2" not in str(raised.value)


def test_the_private_names_of_pymysql_aiomysql_and_mysqlclient_are_where_they_were():
    async def unconnected():
        return aiomysql.Connection()

    shared = ["_result", "_affected_rows", "_execute_command", "_read_packet", "_read_query_result"]
    for connection, names in (
        (pymysql.Connection(defer_connect=True), [*shared, "_sock", "_read_timeout", "_ssl_required"]),
        (asyncio.run(unconnected()), [*shared, "_writer", "_reader", "_connect", "_request_authentication"]),
        (MySQLdb.connections.Connection, ["set_server_option", "fileno", "client_flag"]),
    ):
        assert [name for name in names if not hasattr(connection, name)] == []
