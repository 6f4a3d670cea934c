"""`einfold info`."""


def info() -> None:
    """Show the devices and versions found."""
    from ..profiler.inventory import inventory  # loads the CUDA side, which a CPU benchmark has no need of

    for name, found in inventory():
        print(f"{name:<15}{found}")
