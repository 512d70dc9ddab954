import django
from django.conf import settings
from django.db import connection, models
from psycopg.conninfo import conninfo_to_dict


def configure(url: str):
    """Point Django at the database, and return its `connection`."""
    options = conninfo_to_dict(url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "CONN_MAX_AGE": None,
        "NAME": options.pop("dbname"),
        **{name.upper(): options.pop(name, "") for name in ("host", "port", "user", "password")},
        "OPTIONS": options,
    }
    settings.configure(DATABASES={"default": database})
    django.setup()
    return connection


def effect_model() -> type[models.Model]:
    """A model cannot be defined until Django is configured."""

    class Effect(models.Model):
        id = models.IntegerField(primary_key=True)
        note = models.TextField()

        class Meta:
            app_label = "benchmarks"
            db_table = "effects"

    return Effect
