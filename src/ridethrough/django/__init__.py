"""Django 5.2 and 6. Set ENGINE to "ridethrough.django.postgresql", ".mysql" or ".sqlite3"."""

from ridethrough.django.decorator import resolve, run_batch, stats, transactional
from ridethrough.django.views import idempotent

__all__ = ["idempotent", "resolve", "run_batch", "stats", "transactional"]
