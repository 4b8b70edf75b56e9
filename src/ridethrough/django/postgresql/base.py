from django.db.backends.postgresql import base

from ridethrough.django.wrapper import Protected


class DatabaseWrapper(Protected, base.DatabaseWrapper):  # type: ignore[misc]
    pass
