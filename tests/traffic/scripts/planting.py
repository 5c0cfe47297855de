"""Arms the fault in this rank's sockets, which `support.shim.beneath_sockets` loads."""

import ctypes

FAULTS = ("none", "high-bit", "low-bit", "swap", "zero")


def damage_next(fault, *, at_least=128, skip=0):
    ctypes.CDLL(None).damage_next(FAULTS.index(fault), ctypes.c_long(at_least), skip)
