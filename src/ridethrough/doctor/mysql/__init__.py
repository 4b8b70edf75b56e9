"""Reading a MySQL or MariaDB server."""

from ridethrough.doctor.mysql.examiner import MySQL

__all__ = ["MySQL"]
