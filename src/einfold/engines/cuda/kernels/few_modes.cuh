// From an index to byte offsets, for kernels whose time is mostly latency. There is no loop, and all is in 32 bits.
#pragma once
#include "index.cuh"

namespace einfold {

struct Offsets { i32 in[ROLES]; };

// Modes that are counted through as one index. Every period a mode wraps and the next one moves, as in a Carry.
template <int MODES> struct FewModes {
  using Jumps = u32[MODES];  // the first mode's stride, then what each other adds to that. They wrap round.

  u32 size;
  Divisor periods[MODES - 1];
  Jumps jumps[ROLES];

  DEVICE i32 offset(u32 index, const Jumps& by) const {
    u32 sum = index * by[0];
#pragma unroll
    for (int m = 1; m < MODES; ++m) sum += periods[m - 1].quotient(index) * by[m];
    return sum;
  }

  DEVICE Offsets locate(u32 index) const {
    Offsets offsets;
#pragma unroll
    for (int role = A; role < ROLES; ++role) offsets.in[role] = offset(index, jumps[role]);
    return offsets;
  }
};

}  // namespace einfold
