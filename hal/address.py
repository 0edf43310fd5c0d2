"""Which addresses stay on this machine. Both ends decide by it what may travel in clear."""

import ipaddress


def is_local(address: str) -> bool:
    """Takes HOST:PORT or unix:PATH. Any name but localhost counts as remote, whatever it resolves to."""
    if address.startswith(("unix:", "unix-abstract:")):
        return True
    host = address.removeprefix("dns:///").rpartition(":")[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
