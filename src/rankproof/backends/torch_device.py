def choose_device(backend: str, asked: str | None, *, set_current: bool) -> str:
    """The value of `Backend.device` for this rank."""
    return "host"
