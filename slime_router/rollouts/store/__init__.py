"""The SQLite files that hold every record, and the folder that holds the files."""
