from django.db import models


class Order(models.Model):
    dish = models.CharField(max_length=100)
    email = models.EmailField()
    failure = models.TextField(blank=True)
