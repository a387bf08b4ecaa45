"""SQLite, export formats and verification."""
