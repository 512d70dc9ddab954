"""The state of every subscription and worker in a database."""

from datetime import UTC, datetime
from typing import Any

from recado.messaging.topics import matches
from recado.stores.shared.session import Session

STATES = ("waiting", "running", "retrying", "held", "dead", "expired")


async def gather_status(session: Session) -> dict[str, Any]:
    workers = [worker for worker in await session.leases.workers() if worker.expires_in > 0]
    subscriptions: dict[int, dict[str, Any]] = {}
    for id, service, name, pattern in await session.reports.routes():
        subscriptions.setdefault(
            id,
            {"service": service, "name": name, "topics": []}
            | dict.fromkeys(STATES, 0)
            | {"oldest_age": None, "workers": sum(id in worker.serves for worker in workers)},
        )["topics"].append(pattern)

    outbox: dict[str, Any] = {"pending": 0, "delayed": 0, "untaken": {}}
    for state, id, topic, count, age in await session.reports.counts():
        takers = [subscriptions[id]] if id in subscriptions else []
        if state in ("pending", "delayed"):
            outbox[state] += count
        if state == "pending":
            # They are as good as in the inbox, whether or not a relay is running.
            takers = [
                s for s in subscriptions.values() if any(matches(topic, p) for p in s["topics"])
            ]
            state = "waiting" if takers else "untaken"
        if state == "untaken":
            outbox["untaken"][topic] = outbox["untaken"].get(topic, 0) + count
        for subscription in takers:
            subscription[state] += count
            if state not in ("dead", "expired"):
                subscription["oldest_age"] = round(max(age, subscription["oldest_age"] or 0), 3)

    return {
        "subscriptions": list(subscriptions.values()),
        "outbox": outbox,
        "workers": [
            {
                "service": worker.service,
                "name": worker.name.rpartition(":")[0],
                "subscriptions": [
                    subscriptions[id]["name"] for id in worker.serves if id in subscriptions
                ],
                "started_at": timestamp(worker.started_at),
            }
            for worker in workers
        ],
    }


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
