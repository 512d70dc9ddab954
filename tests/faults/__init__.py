"""Real processes, killed, frozen and cut off. `stage.py` directs them, and they run `app.py`."""
