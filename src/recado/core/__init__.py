"""Building blocks that know nothing of messages."""
