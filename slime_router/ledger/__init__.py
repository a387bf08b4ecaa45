"""Memory and SQLite as one thing: sessions, turns, rewards and retention."""
