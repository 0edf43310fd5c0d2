"""The connection to a server, its sessions, and the objects that live in them."""
