"""Reads the arrays of a call that has a block-sparse tensor among them, and finds its program."""

from collections.abc import Mapping

from einfold.arrays import Array, Library, Operand
from einfold.frontend.call import WRITTEN
from einfold.frontend.overlap import Footprint, check_buffer, check_buffer_address
from einfold.frontend.request import Request, Scaling

from .overlap import meets_range
from .planner import plan_sparse
from .program import Sparse, SparseProgram
from .storage import is_aligned, library_and_array, read_array
from .views import SparseTensor


def read_call(
    request: Request, named: Mapping[str, SparseTensor | Array], scaling: Scaling
) -> tuple[SparseProgram, list[SparseTensor | Array], Array]:
    """The program, the arrays as it takes them, and any workspace buffer."""
    first = next(name for name, array in named.items() if type(array) is SparseTensor)
    library = named[first].storage.form.library
    arrays: list[SparseTensor | Array] = []
    arguments: list[Sparse | Operand] = []
    for name, array in named.items():
        if type(array) is SparseTensor:
            form = array.storage.form
            if form.library is not library:
                raise _mixed(first, library, name, form.library)
            arguments.append((form, array.modes, array.dtype))
        elif name in ("runs", "rows"):  # the planner refuses their groups
            continue
        else:
            array, operand = _read_dense(name, array, first, library)
            arguments.append(operand)
        arrays.append(array)
    names = tuple(named)
    if names[-1] != "workspace":
        return plan_sparse(request, scaling, library, names, *arguments), arrays, None
    if type(arrays[-1]) is SparseTensor:
        raise TypeError("The workspace must be a dense array.")
    program = plan_sparse(request, scaling, library, names[:-1], *arguments[:-1])
    _check_workspace(program, dict(zip(names, arrays[:-1], strict=False)), arrays[-1])
    return program, arrays[:-1], arrays[-1]


def _read_dense(name: str, array: Array, first: str, library: Library) -> tuple[Array, Operand]:
    if name in WRITTEN and library_and_array(name, array)[0] is library:
        library.check_writeable(name, array)
    its_library, array = read_array(name, array)[:2] if name == "out" else library_and_array(name, array)
    if its_library is not library:
        raise _mixed(first, library, name, its_library)
    array = library.adopt(array)
    operand = library.describe(array)
    if name == "workspace" or is_aligned(operand):
        return array, operand
    array = library.cast(array, operand.spec.dtype)
    return array, library.describe(array)


def _mixed(first: str, library: Library, name: str, other: Library) -> TypeError:
    return TypeError(f"The libraries differ: {first} is from {library.name} but {name} is from {other.name}.")


def _check_workspace(program: SparseProgram, named: Mapping[str, SparseTensor | Array], buffer: Array) -> None:
    library = program.library
    spec, address = library.describe(buffer).spec, library.address(buffer)
    if spec.device != program.device:
        raise ValueError(f"The devices differ: operand 0 is on {program.device} but workspace is on {spec.device}.")
    check_buffer(spec, 0)
    check_buffer_address(spec, address)
    for name, array in named.items():
        if type(array) is SparseTensor:
            meets = meets_range(array.storage, address, address + spec.nbytes)
        else:
            meets = Footprint(spec).meets(address, Footprint(library.describe(array).spec), library.address(array))
        if meets:
            raise ValueError(f"The workspace overlaps {name}.")
