"""How a message travels. Read in order: outbox, relay, consumer, slot, delivery."""
