"""`manage.py recado`, and real workers."""

import json

import psycopg
import pytest

from tests.django_app.conftest import Project
from tests.support.waiting import wait_until

MIGRATE = """
        for alias in ("default", "the-books"):
            call("migrate", database=alias, verbosity=0)"""


def test_workers_and_operators(project):
    project.shell(f"""{MIGRATE}
        publish(Sold("tea"), Sold("bad"), Sold("callback"), Loose("bad"), Awaited("a"))
        publish(Sold("tea"), using="the-books")
    """)
    output = project.manage("recado run --drain")
    assert "on_commit callback failed" in output and "will try again" not in output
    project.manage("recado run --processes 2 --database the-books --drain")
    [letter] = json.loads(project.manage("recado dead list --subscription loose --json"))
    assert "in a transaction: False" in letter["error"]

    project.shell("""
        import io, json, signal
        from django.core.management import CommandError

        def recado(*args, **options):
            try:
                call("recado", *args, stdout=(out := io.StringIO()), **options)
            except CommandError as error:
                return f"refused: {error}"
            return out.getvalue()

        sold = ["callback", "callback committed", "tea", "tea committed"]
        assert notes() == ["a awaited", "bad loose", *sold], notes()
        assert notes("the-books") == ["tea entered"]
        assert "Replayed 2 dead letters.\\n" == recado("dead", "replay", "--all")
        recado("run", drain=True, only=["loose"])
        assert notes().count("bad loose") == 2
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert "dropped 1 unfinished" in recado("unsubscribe", "sales")
        assert "0 messages" in recado("abandon", "till.*")
        status = json.loads(recado("status", json=True, database="the-books"))
        assert [row["name"] for row in status["subscriptions"]] == ["ledger"]
        assert recado("dead", "show", 999) == "refused: There is no dead letter 999."
        assert recado("status", "--colour").startswith("refused: No such option")
        assert recado("status", database="archive").startswith("refused: There is no bus")

        for everything in (False, True):
            call("dumpdata", all=everything, stdout=(out := io.StringIO()))
            assert "till.note" in out.getvalue() and "recado.deadletter" not in out.getvalue()
        import sys
        for answer, left in (("no", 1), ("yes", 0)):
            sys.stdin = io.StringIO(answer)
            call("flush")
            assert len(json.loads(recado("dead", "list", "--json"))) == bool(notes()) == left
    """)


def test_help_and_mistakes(processes):
    project = Project(processes)
    usage = project.manage("recado run --help")
    assert "manage.py recado run" in usage and "--drain" in usage and "TARGET" not in usage
    assert "Run `manage.py migrate`" in project.manage("recado status", status=1)


@pytest.mark.parametrize("max_age", [0, None])
def test_djangos_own_connections_recover_as_a_requests_do(processes, postgres_url, max_age):
    project = Project(processes, postgres_url, postgres_url)
    for database in project.databases.values():
        database["CONN_MAX_AGE"] = max_age
    publish = "publish(*(event({!r}) for event in (Loose, Awaited, Copied)))".format
    project.shell(f"call('migrate', verbosity=0); {publish('before')}")
    worker = project.start("manage.py", "recado", "run")
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"

    with psycopg.connect(postgres_url, autocommit=True) as db:

        def count(rows):
            return db.execute(f"SELECT count(*) {rows}").fetchone()[0]

        wait_until(lambda: count("FROM till_note") == 3 and not count("FROM recado.inbox"))
        kept = 0 if max_age == 0 else 3
        wait_until(lambda: count(f"{others} AND application_name = ''") == kept)
        db.execute(f"SELECT pg_terminate_backend(pid) {others}")
        project.shell(publish("after"))
        wait_until(lambda: count("FROM (SELECT DISTINCT text FROM till_note) n") == 6)
    assert worker.stop() == 0
    # Only a connection that was kept can be stale. The loss of recado's own spends no attempt.
    assert ("will try again" in worker.output) == bool(kept)
