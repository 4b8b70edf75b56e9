"""The database backend: Django's own for MySQL and MariaDB, protected."""
