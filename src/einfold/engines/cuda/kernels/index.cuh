// From a position in a tile to a byte offset in a tensor. Extents and strides are all run-time values.
#pragma once
#include "operands.cuh"

namespace einfold {

// Division of numbers below 2^31 by a multiplication and a shift (Granlund and Montgomery, 1994).
struct Divisor {
  u32 value, multiplier, shift;

  DEVICE u32 quotient(u32 n) const { return (ptx::multiply_high(n, multiplier) + n) >> shift; }

  // Returns the remainder and leaves the quotient in n.
  DEVICE u32 take_from(u32& n) const {
    u32 whole = n;
    n = quotient(n);
    return whole - n * value;
  }
};

// Every `period` steps along an axis a mode wraps and the next one moves, which adds `jump` to the usual stride.
struct Carry {
  Divisor period;
  i64 jump[ROLES];
};

// Modes that are counted through as one index, and cut into tiles. Strides and jumps are in bytes, by Role.
struct Axis {
  Divisor tile, tiles;
  u32 extent, first_carry, end_carry;
  i64 stride[ROLES];
};

// M, N, K or L. A tile of the group is a box over its axes, and the first axis runs fastest.
struct Group { u32 first_axis, end_axis; };

template <int AXES, int CARRIES> struct IndexSpace {
  Axis axes[AXES];
  Carry carries[CARRIES];

  // The offsets of positions first, first + step and so on. One warp's work here is all latency, so they go together.
  template <Role ROLE, int COUNT>
  DEVICE void locate(i64 (&offsets)[COUNT], Group group, u32 tile, u32 first, u32 step) const {
    u32 position[COUNT], index[COUNT], outside[COUNT];
    for (int i = 0; i < COUNT; ++i) position[i] = first + i * step, offsets[i] = 0, outside[i] = 0;
#pragma unroll 1
    for (u32 a = group.first_axis; a < group.end_axis; ++a) {
      const Axis& axis = axes[a];
      u32 start = axis.tiles.take_from(tile) * axis.tile.value;
      for (int i = 0; i < COUNT; ++i) {
        index[i] = start + axis.tile.take_from(position[i]);
        outside[i] |= index[i] >= axis.extent;
        offsets[i] += index[i] * axis.stride[ROLE];
      }
#pragma unroll 1
      for (u32 c = axis.first_carry; c < axis.end_carry; ++c)
        for (int i = 0; i < COUNT; ++i) offsets[i] += carries[c].period.quotient(index[i]) * carries[c].jump[ROLE];
    }
    for (int i = 0; i < COUNT; ++i)
      if (outside[i] | position[i] | tile) offsets[i] = NOWHERE;
  }

  template <Role ROLE> DEVICE i64 offset(Group group, u32 tile, u32 position) const {
    i64 one[1];
    locate<ROLE>(one, group, tile, position, 0);
    return one[0];
  }
};

// What the roles of a tiled kernel all need to know.
struct Tensors {
  Operands operands;
  Group m, n, k, l;
  IndexSpace<12, 48> space;
};

}  // namespace einfold
