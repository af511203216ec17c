"""Identifies the local user at the other end of a TCP connection."""

import socket
import struct
import sys
from ipaddress import ip_address

# The structures and constants are those of sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
_REQUEST = struct.Struct("=IHH8x BBxxI HH16s16s4x8s")  # nlmsghdr, inet_diag_req_v2
_REPLY = struct.Struct("=4xH10x xB62x II")  # nlmsg_type; idiag_state, idiag_uid and idiag_inode
_TCP_LISTEN = 10


def get_peer_uid(peer: tuple[str, int], local: tuple[str, int]) -> int | None:
    """The uid that owns the socket at `peer`. None if that socket is remote or closed, or the system is not Linux."""
    if sys.platform != "linux":
        return None
    source, destination = ip_address(peer[0]), ip_address(local[0])
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    header = (_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, family, socket.IPPROTO_TCP, _ALL_STATES)
    ports = (socket.htons(peer[1]), socket.htons(local[1]))
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink:
            netlink.send(_REQUEST.pack(*header, *ports, source.packed, destination.packed, _NO_COOKIE))
            reply = netlink.recv(4096, socket.MSG_DONTWAIT)  # the kernel queues the reply before send returns
    except OSError:  # a sandbox may have no netlink
        return None
    message_type, state, uid, inode = _REPLY.unpack_from(reply.ljust(_REPLY.size))
    # The kernel falls back to a listener on the peer's port, and reports uid 0 for a socket that no process holds.
    return int(uid) if message_type == _SOCK_DIAG_BY_FAMILY and state != _TCP_LISTEN and inode else None
