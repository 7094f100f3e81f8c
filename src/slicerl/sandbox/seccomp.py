"""The seccomp filter that bubblewrap loads. It closes what namespaces and limits leave open."""

import errno
import socket
import struct

MACHINES = ("x86_64", "aarch64")
"""Each pair of numbers below is for these, in this order."""

_ARCHITECTURE = (0xC000003E, 0xC00000B7)
_MISSING = {
    # Memory that no process holds, and that no limit would count.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # The worker's keyrings belong to no namespace.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # A filter cannot see the arguments of these two. The C library falls back to `clone`.
    "clone3": (435, 435),
    "io_uring_setup": (425, 425),
    # The usual ways into the kernel.
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
_CLONE, _UNSHARE, _SOCKET, _PRLIMIT = (56, 220), (272, 97), (41, 198), (302, 261)
_CLONE_NEWUSER = 0x10000000
_X32_CALLS = 0x40000000
_AF_NETLINK = 16

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)

type _Instruction = tuple[int, int, int, int]
"""An operation, how many instructions it skips if true and if false, and its operand."""


def compiled_filter(machine: str) -> bytes:
    """Returns the filter as classic BPF."""
    column = MACHINES.index(machine)
    missing, forbidden = _refuse(errno.ENOSYS), _refuse(errno.EPERM)
    program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, _ARCHITECTURE[column]), missing]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _X32_CALLS), missing]
    for numbers in _MISSING.values():
        program += [(_IF_EQUAL, 0, 1, numbers[column]), missing]

    # In a user namespace of its own, a command could mount a tmpfs of any size.
    no_user_namespace = [(_IF_ANY_BIT, 0, 1, _CLONE_NEWUSER), forbidden, _ALLOW]
    # Other families, such as a virtual machine's vsock, lead out of a network namespace.
    families = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, _AF_NETLINK)
    by_first_argument = {
        _CLONE: no_user_namespace,
        _UNSHARE: no_user_namespace,
        _SOCKET: [*_allow_only(*families), _refuse(errno.EAFNOSUPPORT)],
        _PRLIMIT: [*_allow_only(0), forbidden],  # Its own limits, and not the supervisor's.
    }
    for numbers, checks in by_first_argument.items():
        program.append((_IF_EQUAL, 0, len(checks) + 1, numbers[column]))
        program += [(_LOAD, 0, 0, _FIRST_ARGUMENT_AT), *checks]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, _ALLOW])


def _refuse(code: int) -> _Instruction:
    return _RETURN, 0, 0, 0x00050000 | code


def _allow_only(*values: int) -> list[_Instruction]:
    return [step for value in values for step in ((_IF_EQUAL, 0, 1, int(value)), _ALLOW)]
