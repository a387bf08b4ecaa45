"""Tokenizers, chat templates and reply parsers."""
