"""Plug-ins for trainers. Nothing else imports them."""
