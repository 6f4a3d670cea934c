// The streaming kernel that gives each thread a few results, in D's order: for short sums, and for none.
//
// It has no shared memory and no tables, so it starts sooner than the box kernel. It leaves the inputs' order to L1.
#pragma once
#include "few_modes.cuh"

namespace einfold {

// A thread's results lie along one mode, which `threads` counts in runs of so many.
struct PointwiseParams {
  using Modes = FewModes<6>;

  Operands operands;
  u32 run, run_extent, terms;
  Offsets next_result, next_term;
  Modes threads;
  Modes::Jumps run_start;
};

// Without HAS_RUNS a thread has one result. That kernel is a program's first more often than any, and compiles quickly.
template <class ElementA, class ElementB, class Accumulator, class Output, bool HAS_RUNS> struct Pointwise {
  using Params = PointwiseParams;
  static constexpr bool IS_NARROW = sizeof(Accumulator) <= 4, IS_WIDE = sizeof(Accumulator) == 16;
#if __CUDA_ARCH__ >= 1000  // where ptxas needs more registers
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 2;
#else
  static constexpr int THREADS = 256, BLOCKS_PER_SM = IS_WIDE ? 3 : 4;
#endif

  template <Role ROLE, class Element> DEVICE static Accumulator read(const Params& p, i32 offset) {
    if constexpr (present<Element>) return p.operands.template read<ROLE, Element, Accumulator>(offset);
    else return {};
  }

  // The loads of a BATCH of terms are in flight at once. Those past an end repeat the last, and are not used.
  template <int RUN, int BATCH, bool SHARES_A> DEVICE static void work_out(const Params& p, u32 thread, Offsets first) {
    u32 last = RUN == 1 ? 0 : p.run_extent - 1 - p.threads.offset(thread, p.run_start);
    auto offset = [&](int role, u32 i) { return first.in[role] + lesser(i, last) * p.next_result.in[role]; };
    Accumulator acc[RUN] = {};
#pragma unroll 1
    for (u32 k = 0; k < p.terms; k += BATCH) {
      Accumulator a[BATCH][SHARES_A ? 1 : RUN], b[BATCH][RUN];
#pragma unroll
      for (int t = 0; t < BATCH; ++t) {
        u32 term = t ? lesser(k + t, p.terms - 1) : k;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
          if (!(SHARES_A && i)) a[t][i] = read<A, ElementA>(p, offset(A, i) + term * p.next_term.in[A]);
          b[t][i] = read<B, ElementB>(p, offset(B, i) + term * p.next_term.in[B]);
        }
      }
#pragma unroll
      for (int t = 0; t < BATCH; ++t)
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
          Accumulator sum = add_term<ElementB>(acc[i], a[t][SHARES_A ? 0 : i], b[t][i]);
          if (!t || k + t < p.terms) acc[i] = sum;
        }
    }

    Output output(p.operands);
    Raw<sizeof(typename Output::ElementD)> results[RUN];  // C may be D, so all of it is read first
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      i64 at[ROLES];
      for (int role = C; role < ROLES; ++role) at[role] = i32(offset(role, i));
      results[i] = bit_cast<Raw<sizeof results[i]>>(output.finish(acc[i], at));
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i) ptx::store_global(p.operands.address[D] + i32(offset(D, i)), results[i], i <= last);
  }

  DEVICE static void run(const Params& p) {
    u32 thread = ptx::block_index() * ptx::block_size() + ptx::thread_index();
    Offsets first = p.threads.locate(thread);
    ptx::follow_previous_kernel();
    if (thread >= p.threads.size) return;
    bool shares_a = !p.next_result.in[A];
    // The accumulators and a batch's loads must fit the registers. `PointwiseRoute.batch` has the same table.
    if constexpr (!HAS_RUNS) {
      if (p.terms == 1) work_out<1, 1, true>(p, thread, first);
      else work_out<1, IS_WIDE ? 4 : 8, true>(p, thread, first);
    } else if (p.terms == 1) {
      if (p.run == 8) work_out<8, 1, true>(p, thread, first);
      else if (IS_NARROW && p.run == 16) work_out<IS_NARROW ? 16 : 8, 1, true>(p, thread, first);
      else if (shares_a) work_out<4, 1, true>(p, thread, first);
      else work_out<4, 1, false>(p, thread, first);
    } else {
      if (p.run == 8) work_out<8, IS_NARROW ? 2 : 1, true>(p, thread, first);
      else if (shares_a) work_out<4, IS_NARROW ? 4 : 2, true>(p, thread, first);
      else work_out<4, IS_WIDE ? 1 : 2, false>(p, thread, first);
    }
  }
};

}  // namespace einfold
