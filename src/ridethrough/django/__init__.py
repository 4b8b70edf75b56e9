"""Django 5.2 and 6. Set ENGINE to "ridethrough.django.postgresql"."""

from ridethrough.django.decorator import resolve, stats, transactional

__all__ = ["resolve", "stats", "transactional"]
