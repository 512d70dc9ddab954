"""`manage.py flush`, which also empties recado's tables. Django's knows only those of models.

Transactional tests end with it, so none leaves messages for the next.
"""

from typing import Any

from django.core.management.commands import flush
from django.db import connections

from recado.integrations.django.buses import all_buses
from recado.integrations.django.testing import empty_tables


class Command(flush.Command):
    def handle(self, **options: Any) -> None:
        alias = options["database"]
        if alias in all_buses():
            # Asked here, since Django's command does not tell what the answer was.
            question = _QUESTION.format(connections[alias].settings_dict["NAME"])
            if options["interactive"] and input(question) != "yes":
                self.stdout.write("Flush cancelled.")
                return
            options["interactive"] = False
            empty_tables(alias)
        super().handle(**options)


_QUESTION = """\
This will IRREVERSIBLY DESTROY all data in the "{}" database, and with it the messages,
dead letters and subscriptions of every service that uses recado there.

    Type 'yes' to continue, or 'no' to cancel: """
