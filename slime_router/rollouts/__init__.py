"""The only owner of sessions, turns, rewards, groups and delivery."""
