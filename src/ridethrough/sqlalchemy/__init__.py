"""SQLAlchemy 2.0 and 2.1."""

from ridethrough.sqlalchemy.decorator import run_batch, transactional
from ridethrough.sqlalchemy.protection import on_commit, protect, resolve, stats, url

__all__ = ["on_commit", "protect", "resolve", "run_batch", "stats", "transactional", "url"]
