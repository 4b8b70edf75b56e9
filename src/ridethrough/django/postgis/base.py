from django.contrib.gis.db.backends.postgis import base

from ridethrough.django.postgresql import base as protected


class DatabaseWrapper(protected.DatabaseWrapper, base.DatabaseWrapper):  # type: ignore[misc]
    pass
