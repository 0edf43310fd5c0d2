"""The server as processes: its supervisor, its start-up, its logs, and what it asks of the host."""
