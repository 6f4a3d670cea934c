"""Some kernel tests again under AddressSanitizer, which also sees stray reads whose values go unused."""

import subprocess
import sys
from pathlib import Path

from emulator import sanitizing_environment

HERE = Path(__file__).parent
TESTS = [
    "test_wgmma_kernel.py::test_tma_fills_a_vector_that_the_edge_cuts_with_zeros",
    "test_wgmma_kernel.py::test_gather_moves_the_widest_aligned_vector",
    "test_wgmma_kernel.py::test_the_spare_block_of_a_cluster_stores_nothing_in_a_batch",
    "test_mma_kernel.py::test_a_multi_mode_tile_with_ragged_edges",
    "test_epilogue.py::test_complex_scalars_and_c",
    "test_workspace_passes.py::test_packing_and_split_k_share_the_workspace",
    "test_wgmma_types.py::test_without_workspace_a_gather_transposes_to_k_major",
    "test_bf16_pieces.py::test_conjugates",
    "test_fused_scales.py::test_each_input_has_a_type_and_strides_of_its_own",
    "test_general_kernel.py::test_one_operand",
    "test_reductions.py::test_the_planner_evens_out_a_ragged_last_wave",
    "test_grouped_kernel.py::test_rows_are_gathered_in_the_loads_and_bad_ones_are_zero",
    "test_scaled_mainloops.py::test_the_recipe_for_each_group",
    "test_sparse_kernels.py::test_producers_follow_terms_of_several_modes_across_pieces",
]


def sanitized_python(*arguments):
    environment = sanitizing_environment() | {"PYTHONPATH": f"{HERE.parents[2] / 'src'}:{HERE.parents[1]}"}
    return subprocess.run([sys.executable, *arguments], cwd=HERE, env=environment, capture_output=True, text=True)


def test_the_kernels_stay_inside_their_buffers():
    result = sanitized_python(
        "-m", "pytest", "-q", "--capture=no", "-x", "-p", "no:cacheprovider", "-m", "not gpu", *TESTS
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_read_past_an_operand_is_reported():
    overread = "case = Case('k->', {'k': 64}, 'float32'); case.extents['k'] += 1"
    run = "case.compute('emulator', Config(family='general'))"
    result = sanitized_python("-c", f"from harness import Case, Config; {overread}; {run}")
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
