"""Plug-ins for trainers. Nothing else imports them, and they import no trainer until one calls them."""
