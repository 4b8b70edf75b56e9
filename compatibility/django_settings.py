import os

import django
from psycopg.conninfo import conninfo_to_dict

_url = conninfo_to_dict(os.environ["DATABASE_URL"])
_server = {key.upper(): _url[key] for key in ("user", "password", "host", "port")}
_engine = "ridethrough.django.postgresql" if os.environ["PROTECTED"] else "django.db.backends.postgresql"

DATABASES = {
    alias: {"ENGINE": _engine, "NAME": f"django_{alias}", **_server} for alias in ("default", "other")
}
if django.VERSION < (6,):  # as its own test settings have it
    DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
SECRET_KEY = "for tests"
USE_TZ = False
