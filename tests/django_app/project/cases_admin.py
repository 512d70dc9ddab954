import re
import time
from html import unescape

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.db import connection
from django.test import Client
from till.handlers import Stock
from till.models import Loose, Sold, notes, publish

from recado.integrations.django import bus
from recado.integrations.django.testing import kit_for

LIST = "/admin/recado/deadletter/"


def staff(*permissions, **options):
    user = User.objects.create(username=f"may {permissions}", is_staff=True)
    codenames = [f"{name}_deadletter" for name in permissions]
    user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
    client = Client(**options)
    client.force_login(user)
    return client


def sql(statement):
    with connection.cursor() as cursor:
        sqlite = connection.vendor == "sqlite"
        cursor.execute(statement.replace("recado.", "recado_") if sqlite else statement)


def listed(client, query=""):
    return [letter.key for letter in client.get(f"{LIST}?{query}").context["cl"].result_list]


def submit(client, page, **button):
    """Send the page's own form, as a browser would."""
    [(action, form)] = re.findall(
        r'<form method="post" action="(/admin/recado.*?)">(.*?)</form>', page.text, re.DOTALL
    )
    fields = re.findall(r'type="hidden" name="(.*?)" value="(.*?)"', form)
    data = {name: [value for key, value in fields if key == name] for name, _ in fields}
    return client.post(unescape(action), data | button, follow=True)


@pytest.fixture
def letters(recado_kit):
    publish(Sold("bad <script>"), Sold("bad egg"), Loose("bad"))
    recado_kit.drain(raise_errors=False)
    return {letter["key"]: letter for letter in recado_kit.dead_letters()}


def test_the_list_filters_and_searches(letters):
    client, egg = staff("view"), letters["bad egg"]
    assert len(listed(client)) == len(listed(client, "died=hour")) == 3
    assert listed(client, "subscription=loose") == listed(client, "topic=till.loose") == [None]
    for term in ("EGG", egg["message_id"], egg["id"]):
        assert listed(client, f"q={term}") == ["bad egg"]
    sql("UPDATE recado.dead_letters SET died_at = died_at - 4000")
    assert listed(client, "died=hour") == listed(client, "expired__exact=1") == []


def test_other_peoples_text_stays_text(letters):
    client = staff("view")
    detail = client.get(f"{LIST}{letters['bad <script>']['id']}/change/").text
    assert "&quot;text&quot;: &quot;bad &lt;script&gt;&quot;" in detail
    assert "Traceback (most recent call last)" in detail
    for page in (detail, client.get(LIST).text):
        assert "&lt;b&gt;no" in page and "<b>no" not in page and "bad <script>" not in page


def test_replay_and_discard_from_the_pages_forms(letters, recado_kit):
    client = staff("view", "replay", "discard", enforce_csrf_checks=True)
    first, second = (client.get(f"{LIST}{letters[key]['id']}/change/") for key in letters if key)
    assert "Replayed 1 dead letter." in submit(client, first, action="replay").text
    assert "Replayed 0 dead letters." in submit(client, first, action="replay").text
    question = submit(client, second, action="discard")
    assert len(recado_kit.dead_letters()) == 2
    assert "Discarded 1 dead letter." in submit(client, question).text

    recado_kit.provide(Stock, Stock(has_all=True))
    assert recado_kit.drain() == 1
    assert "bad <script> committed" in notes()
    assert listed(client) == [None]
    assert LogEntry.objects.count() == 2
    assert "Discarded 1 dead letter" in client.get("/admin/").text


def test_discarding_all_asks_again_if_more_have_died_since(letters, recado_kit):
    client = staff("view", "discard")
    form = {"action": "discard", "_selected_action": letters[None]["id"], "select_across": 1}
    question = client.post(LIST, form)
    publish(Sold("bad apple"))
    recado_kit.drain(raise_errors=False)

    again = submit(client, question)

    assert "Discard 4 dead letters?" in again.text and len(recado_kit.dead_letters()) == 4
    assert "Discarded 4 dead letters." in submit(client, again).text


def test_each_action_needs_its_own_permission_and_a_post(letters, recado_kit):
    id = letters["bad egg"]["id"]
    assert staff().get(LIST).status_code == 403
    assert staff("replay").get(f"{LIST}{id}/change/").status_code == 403
    for action, other in (("replay", "discard"), ("discard", "replay")):
        client, form = staff("view", other), {"_selected_action": id, "post": 1}
        assert f'value="{action}"' not in client.get(f"{LIST}{id}/change/").text
        client.post(LIST, form | {"action": action, "index": 0})
        client.get(LIST, form | {"action": other, "index": 0})
    assert len(recado_kit.dead_letters()) == 3


def test_another_services_letters_are_out_of_reach(letters, recado_kit):
    sql("UPDATE recado.subscriptions SET service = 'theirs' WHERE name = 'sales'")
    client, id = staff("view", "discard"), letters["bad egg"]["id"]
    assert listed(client) == [None]
    assert client.get(f"{LIST}{id}/change/").status_code == 404
    form = {"action": "discard", "_selected_action": id, "select_across": 1, "post": 1}
    client.post(LIST, form)
    sql(f"UPDATE recado.subscriptions SET service = '{bus.service}'")
    assert len(listed(client)) == 2


def test_each_database_has_its_own_letters(letters, recado_kit):
    publish(Sold("bad sum"), using="the-books")
    kit_for("the-books").drain(raise_errors=False)
    client = staff("view", "discard")
    assert client.get(f"{LIST}?database=replica").status_code == 404
    found = client.get(f"{LIST}?database=the-books&q=unbalanced")
    [link] = re.findall(r'href="([^"]*/change/.*?)"', found.text)
    page = client.get(unescape(link))
    assert "unbalanced" in page.text
    back = submit(client, submit(client, page, action="discard"))
    assert back.context["cl"].query == "unbalanced"
    assert (len(recado_kit.dead_letters()), kit_for("the-books").dead_letters()) == (3, [])


@pytest.mark.django_db(transaction=True, databases=["default", "the-books"])
def test_a_hundred_thousand(letters):
    numbers = """WITH RECURSIVE n (i) AS (
        SELECT 1000000 UNION ALL SELECT i + 1 FROM n WHERE i < 1099999)"""
    override = "OVERRIDING SYSTEM VALUE" if connection.vendor == "postgresql" else ""
    sql(f"""{numbers} INSERT INTO recado.outbox
            (seq, published_at, lane, version, size, id, source, topic, key, payload) {override}
            SELECT i, 0, i, 1, 2, i, 'shop', 'till.sold', i, '{{}}' FROM n""")
    sql(f"""{numbers} INSERT INTO recado.dead_letters
            (id, seq, died_at, subscription, attempts, error, traceback)
            SELECT i, i, 0, s.id, 1, 'Error ' || i, ''
            FROM n, recado.subscriptions s WHERE s.name = 'sales'""")
    client = staff("view", "replay")
    started = time.monotonic()
    assert len(listed(client)) == 100
    assert listed(client, "q=error 1050000") == ["1050000"]
    page = client.get(f"{LIST}1050000/change/")
    assert "Replayed 1 dead letter." in submit(client, page, action="replay").text
    form = {"action": "replay", "_selected_action": 1, "select_across": 1, "index": 0}
    assert "Replayed 10,000 dead" in client.post(f"{LIST}?q=error 101", form, follow=True).text
    assert time.monotonic() - started < 30  # a plan that is quadratic takes many minutes
