"""Dead letters as a read-only model, for the admin and its permissions. It has no table."""

from typing import Any

from django.db import models
from django.db.models.sql import Query
from django.db.models.sql.datastructures import BaseTable

from recado.integrations.django.buses import bus_for

# A LEFT JOIN that no column needs is left out, so counting does not read the outbox.
_LETTERS = """
    SELECT d.id, s.service, s.name AS subscription, m.topic, m.key, m.id AS message_id, d.attempts,
           d.died_at, d.error, d.expired, d.given_up IS NOT NULL AS when_dead, d.traceback,
           m.source, m.version, m.published_at, m.causation_id,
           coalesce(m.correlation_id, m.id) AS correlation_id, m.headers, m.payload
    FROM recado.dead_letters d
    JOIN recado.subscriptions s ON s.id = d.subscription
    LEFT JOIN recado.outbox m ON m.seq = d.seq"""


class _Joined(BaseTable):
    # Not a view, which would stand in the way of recado's later migrations.
    def as_sql(self, compiler: Any, connection: Any) -> Any:
        name, parameters = super().as_sql(compiler, connection)
        sql = _LETTERS.replace("recado.", "recado_") if connection.vendor == "sqlite" else _LETTERS
        return f"({sql}) {name}", parameters


class _Query(Query):
    base_table_class = _Joined


class _Nothing(models.Manager["DeadLetter"]):
    """What dumpdata, and anything else that walks all models, finds."""

    def get_queryset(self) -> models.QuerySet["DeadLetter"]:
        return super().get_queryset().none()


class DeadLetter(models.Model):
    id = models.BigIntegerField(primary_key=True)
    service = models.TextField()
    subscription = models.TextField()
    topic = models.TextField()
    key = models.TextField(null=True)
    message_id = models.TextField()
    attempts = models.IntegerField()
    died_at = models.FloatField()
    error = models.TextField()
    expired = models.BooleanField()
    when_dead = models.BooleanField()
    traceback = models.TextField()
    source = models.TextField()
    version = models.IntegerField()
    published_at = models.FloatField()
    causation_id = models.TextField(null=True)
    correlation_id = models.TextField()
    headers = models.TextField(null=True)
    payload = models.TextField()

    nothing = _Nothing()

    class Meta:
        managed = False
        base_manager_name = "nothing"
        default_permissions = ("view",)
        permissions = (
            ("replay_deadletter", "Can replay dead letter"),
            ("discard_deadletter", "Can discard dead letter"),
        )

    def __str__(self) -> str:
        return f"Dead letter {self.id}"


def dead_letters(alias: str) -> models.QuerySet[DeadLetter]:
    """This service's, on one database."""
    everyones: models.QuerySet[DeadLetter] = models.QuerySet(
        DeadLetter, _Query(DeadLetter), using=alias
    )
    return everyones.filter(service=bus_for(alias).service)
