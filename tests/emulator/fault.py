"""The emulator's one exception."""


class Fault(RuntimeError):
    """On a GPU this would be refused, trap, hang or be undefined."""


def require(condition, complaint):
    if not condition:
        raise Fault(complaint)
