"""The database backend: Django's own for SQLite, with `@transactional`, keys and batches."""
