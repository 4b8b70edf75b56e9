"""The database backend: Django's own for PostgreSQL, protected."""
