"""ENGINE = "ridethrough.django.sqlite3"."""
