"""The SQL that both databases run, over the few things that `Sql` leaves to each."""
