"""Two databases with a bus each, and one that the router keeps recado out of."""

import json
import os

RECADO = {
    "SERVICE": "shop",
    "LIFESPAN": "till.handlers.lifespan",
    "DATABASES": {"default": {}, "the-books": {"SERVICE": "books"}},
}
DATABASES = json.loads(os.environ["DATABASES"])
DATABASE_ROUTERS = ["settings.Router"]
INSTALLED_APPS = [
    *(f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes", "messages", "sessions")),
    *("till", "recado.integrations.django", "ledger"),
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": _PROCESSORS},
    }
]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ROOT_URLCONF = "urls"
SECRET_KEY = "test"
STATIC_URL = "static/"
USE_THOUSAND_SEPARATOR = True


class Router:
    def allow_migrate(self, db, app_label, **hints):
        return db == "default" or (db == "the-books" and app_label in ("recado", "till"))


globals().update(json.loads(os.environ.get("SETTINGS", "{}")))
