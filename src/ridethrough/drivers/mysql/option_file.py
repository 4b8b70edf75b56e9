"""Trying a my.cnf before the driver does, whose parser's errors quote the line, and so the password."""

import configparser
import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from ridethrough.errors import InvalidValue

_FAULTS: dict[type[Exception], str] = {
    configparser.MissingSectionHeaderError: "it has no section header. Put [client] on its first line",
    configparser.DuplicateSectionError: "it repeats a section. Merge the two",
    configparser.DuplicateOptionError: "it repeats an option in one section. Keep one",
    UnicodeDecodeError: "it is in another encoding than this program's. Save it as UTF-8",
    ValueError: "its port is not a number. Correct that",
}
_OTHER_FAULT = "a line is malformed. Write each option as name=value, with no indent"


def check_option_file(params: Mapping[str, Any], driver: str) -> None:
    # mysqlclient leaves the file to the C library, which allows more and quotes nothing.
    if driver == "mysqldb" or not (path := params.get("read_default_file")):
        return
    parser = (
        import_module("pymysql.optionfile").Parser if driver == "pymysql" else configparser.RawConfigParser
    )()
    group = params.get("read_default_group") or "client"
    try:
        parser.read(os.path.expanduser(path))
        if driver != "pymysql" and parser.has_option(group, "port"):  # PyMySQL keeps the URL's
            int(parser.get(group, "port"))
        return
    except Exception as error:
        fault = _FAULTS.get(type(error), _OTHER_FAULT)
    # Outside the handler, since `from None` would still keep the parser's error as its context.
    raise InvalidValue(f"The option file {path} cannot be used: {fault}.")
