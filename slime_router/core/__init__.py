"""The types and small tools that the server and its clients share. Nothing here imports another package of ours."""
