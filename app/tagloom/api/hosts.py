"""Host names and addresses. The client imports this module, so it has no dependencies."""

import ipaddress


def is_loopback(address: str) -> bool:
    """Return whether `address` is a loopback IP address."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def is_local_host(host: str) -> bool:
    """Return whether `host`, a lower-case name or an IP address, always denotes the caller's own machine."""
    return is_loopback(host) or host.removesuffix(".").rpartition(".")[2] == "localhost"
