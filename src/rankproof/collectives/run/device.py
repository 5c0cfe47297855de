from rankproof.collectives.run.memory import HostMemory, Memory


def open_memory(device: str) -> Memory:
    return HostMemory()
