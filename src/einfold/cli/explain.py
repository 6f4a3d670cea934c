"""`einfold explain`."""

from typing import Annotated

import typer

from ..distributed import Schedule
from ..profiler.case import dtype_named
from ..profiler.prediction import explain_schedule


def explain(
    subject: Annotated[str, typer.Argument(help=f"A schedule: {', '.join(Schedule)}.")],
    mnk: Annotated[tuple[int, int, int], typer.Option(metavar="M N K", help="The extents of the whole product.")],
    ranks: Annotated[int, typer.Option(min=1, max=4096, help="The number of GPUs.")],
    link: Annotated[float, typer.Option(help="What a GPU can send, and receive, in GB/s. An H100's NVLink has 450.")],
    dtype: Annotated[str, typer.Option(help="The operands' type.")] = "bfloat16",
    partials: Annotated[str | None, typer.Option(help="The partial sums' type, if it is not the result's.")] = None,
    rank: Annotated[int, typer.Option(min=0, help="Whose steps to show.")] = 0,
) -> None:
    """Show a tensor-parallel schedule's steps and buffers, and predict its time. It needs no GPU."""
    lines = explain_schedule(
        Schedule(subject.lower().replace("_", "-")),
        mnk,
        dtype_named(dtype),
        rank=rank,
        ranks=ranks,
        link_bytes_per_second=link * 1e9,
        partials=dtype_named(partials) if partials else None,
    )
    print(*lines, sep="\n")
