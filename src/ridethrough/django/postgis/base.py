from django.contrib.gis.db.backends.postgis import base

from ridethrough.django.wrapper import Protected


class DatabaseWrapper(Protected, base.DatabaseWrapper):  # type: ignore[misc]
    pass
