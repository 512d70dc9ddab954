from django.db import migrations, models

from recado.integrations.django.schema import InstallSchema


class Migration(migrations.Migration):
    initial = True

    operations = (
        InstallSchema(1),
        migrations.CreateModel(
            name="DeadLetter",
            fields=[("id", models.BigIntegerField(primary_key=True, serialize=False))],
            options={
                "managed": False,
                "base_manager_name": "nothing",
                "default_permissions": ("view",),
                "permissions": (
                    ("replay_deadletter", "Can replay dead letter"),
                    ("discard_deadletter", "Can discard dead letter"),
                ),
            },
        ),
    )
