"""Python imports this at start-up in every process of a command that runs with `planted.beneath_mpi`."""

from support.planted import install

install()
