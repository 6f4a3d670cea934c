"""`einfold explain` on equations and suites. Its tensor-parallel schedules are tested beside them."""

import re

import pytest

from einfold.cli import main


def explained(capsys, *arguments):
    assert main(["explain", *arguments]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_it_shows_the_folded_modes_and_a_floor_that_memory_sets(capsys):
    lines = explained(capsys, "abk,kc->cab", "--extents", "a=640,b=96,kc=64", "--dtype", "F16", "--device", "H100")
    assert {"M ab 61440 64 - 1", "N c 64 - 1 61440", "K k 64 1 64 -"} <= set(lines)
    moved = 2 * (2 * 61440 * 64 + 64 * 64)
    assert f"floor {moved / 3.05e6:.2f} us on an H100, bound by memory" in lines
    assert any(line.startswith("503.3 MFLOP take 0.63 us") for line in lines)


@pytest.mark.parametrize(("flags", "teraflops"), [([], 137), (["--tf32"], 412)])
def test_arithmetic_bounds_a_large_product(capsys, flags, teraflops):
    lines = explained(capsys, "mk,kn->mn", "--extents", "mnk=4096", "--dtype", "f32", "--device", "h100", *flags)
    assert f"floor {2 * 4096**3 / teraflops / 1e6:.2f} us on an H100, bound by arithmetic" in lines


def test_it_shows_the_path_and_each_steps_rivals(capsys):
    lines = explained(capsys, "ab,bc,cd->ad", "--extents", "abc=2048,d=16", "--device", "h100")
    steps = [line.split("->")[0] for line in lines if line.startswith("step")]
    assert steps == ["step 1: multiply bc,cd", "step 2: multiply ab,db"]
    ranked = [line for line in lines if re.match(r"[\d.]+ us ", line)]
    tiles = [line.split()[1] for line in lines if line.startswith("tile")]
    assert [line.split()[3].rstrip(",") for line in ranked if line.endswith("<- chosen")] == tiles
    assert len(ranked) >= 8


def test_it_takes_a_suites_case_with_its_epilogue(capsys):
    lines = explained(capsys, "inference", "-k", "e4m3_vector_scales", "--device", "h100")
    assert lines[0] == "e4m3_vector_scales"
    assert "folded labels extent A stride B stride D stride scale_a stride scale_b stride" in lines


def test_a_grouped_case_ends_with_the_floor_of_its_own_routing(capsys):
    lines = explained(capsys, "grouped", "-k", "mixtral_up_decode", "--device", "h100")
    assert "groups of t by e | int32 ends on the device" in lines
    assert lines[-4] == "with the case's groups, of 0 to 17 rows, 1 of 8 empty:"
    assert lines[-1].startswith("floor 540.4")


def test_flags_give_an_equation_groups_block_scales_and_narrow_weights(capsys):
    flags = "--extents", "t=64,e=4,nk=256", "--groups", "t, e", "--b-dtype", "int8", "--scale-blocks", "None,1x1x128"
    lines = explained(capsys, "tk,enk->tn", *flags, "--device", "h100")
    assert "bfloat16[64, 256], int8[4, 256, 256] -> bfloat16[64, 256]" in lines[0]
    assert lines[-4].startswith("with near-even groups")
    assert lines[-3].startswith(f"{(2 * 2 * 64 * 256 + 4 * 256 * 256 + 4 * 4 * 256 * 2) / 1e3:.4g} kB")


def test_it_explains_the_cpus_route(capsys):
    lines = explained(capsys, "mk,kn->mn", "--extents", "mnk=8", "--dtype", "f64", "--device", "cpu")
    assert any("on this CPU" in line for line in lines)
    assert any(line.startswith("why: the strides already form a GEMM") for line in lines)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["ab,bc->ac"], "label a"),
        (["ab,bc->ac", "--extents", "abcd=4"], "label d"),
        (["ab,bc->az", "--extents", "abc=4"], "z"),
        (["...b,bc", "--extents", "bc=4"], "ellipsis"),
        (["ab,bc->ac", "--extents", "ab=4,c=1:9"], "--extents"),
        (["ab,bc->ac", "--extents", "abc=4", "--device", "tpu"], "tpu"),
        (["ab,bc->ac", "--extents", "abc=4", "--rank", "1"], "--rank"),
        (["a,b,c->abc", "--extents", "abc=1000000000"], "bytes"),
        (["gemm", "--tf32"], "--tf32"),
        (["grouped", "--groups", "t,e"], "--groups"),
        (["tk,enk->tn", "--extents", "tenk=4", "--groups", "t"], "--groups"),
        (["tk,enk->tn", "--extents", "tenk=4", "--groups", "k,t"], "label k"),
        (["mk,nk->mn", "--extents", "mnk=4", "--scale-blocks", "1x128"], "--scale-blocks"),
        (["mk,nk->mn", "--extents", "mnk=4", "--scale-blocks", "128,128"], "each label of 'mk'"),
        (["nosuch"], "nosuch"),
        (["all-gather-a", "--ranks", "2"], "--mnk"),
        (["ring", "--ranks", "2"], "all-gather-a"),
    ],
)
def test_bad_input_is_one_line(capsys, arguments, named):
    assert main(["explain", *arguments]) == 2
    output = capsys.readouterr()
    [line] = output.err.splitlines()
    assert named in line
    assert not output.out
