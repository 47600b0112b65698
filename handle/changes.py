"""Tells a dispatcher, in one comparison, that nothing has changed which a choice of algorithm depends on."""


class _Changes:
    __slots__ = ("latest",)

    def __init__(self) -> None:
        self.note()

    def note(self) -> None:
        """After the change, to any handle's settings, the registry or the tuned results."""
        self.latest = object()


changes = _Changes()
