"""One file per driver or ORM: join a transaction, or open one for a handler."""
