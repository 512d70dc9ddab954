"""The `effects` table as each ORM sees it, for recado and its peers alike."""
