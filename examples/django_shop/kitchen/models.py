from django.db import models


class Ticket(models.Model):
    order_id = models.BigIntegerField()
    request_id = models.TextField(null=True)
    archived = models.BooleanField(default=False)
