"""All the SQL. What PostgreSQL and SQLite can run alike is in `shared`."""
