"""What runs in the engine processes, and the messages and shared memory by which the front drives them.

    fork server ──fork──> loader ──fork──> worker
    imports the runtimes  compiles models  runs them

They hold no network socket, token or key, and nothing that cannot be made again.
"""
