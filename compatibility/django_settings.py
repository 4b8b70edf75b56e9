import os

import django
from psycopg.conninfo import conninfo_to_dict

_scheme, _rest = os.environ["DATABASE_URL"].split("://")
_url = conninfo_to_dict(f"postgresql://{_rest}")
_server = {key.upper(): _url[key] for key in ("user", "password", "host", "port")}
_backends = "ridethrough.django" if os.environ["PROTECTED"] else "django.db.backends"
_engine = f"{_backends}.{_scheme.replace('mariadb', 'mysql')}"

DATABASES = {
    alias: {
        "ENGINE": _engine,
        "NAME": "lab" if _scheme == "mariadb" else f"django_{alias}",
        "TEST": {"NAME": f"test_{alias}"},
        **_server,
    }
    for alias in ("default", "other")
}
if django.VERSION < (6,):  # as its own test settings have it
    DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
SECRET_KEY = "for tests"
USE_TZ = False
