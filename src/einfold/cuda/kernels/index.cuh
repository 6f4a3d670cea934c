// From a position in a tile to a byte offset in a tensor. Extents and strides are all run-time values.
#pragma once
#include "operands.cuh"

namespace einfold {

// Division of numbers below 2^31 by a multiplication and a shift (Granlund and Montgomery, 1994).
struct Divisor {
  u32 value, multiplier, shift;

  // Returns the remainder and leaves the quotient in n.
  DEVICE u32 take_from(u32& n) const {
    u32 quotient = (ptx::multiply_high(n, multiplier) + n) >> shift, remainder = n - quotient * value;
    n = quotient;
    return remainder;
  }
};

struct Mode {
  Divisor extent;
  i64 stride[4];  // in bytes, by Role
};

// Modes that are counted through as one index, and cut into tiles.
struct Axis {
  Divisor tile, tiles;
  u32 extent, first_mode, end_mode;
};

// M, N, K or L. A tile of the group is a box over its axes, and the first axis runs fastest.
struct Group { u32 first_axis, end_axis; };

// The offset of a position past a ragged edge. Sums of offsets that include one or two stay recognisable.
constexpr i64 NOWHERE = -(1ll << 61);
DEVICE bool exists(i64 offset) { return i32(offset >> 32) > i32(NOWHERE >> 33); }

template <int AXES, int MODES> struct IndexSpace {
  Axis axes[AXES];
  Mode modes[MODES];

  template <Role ROLE> DEVICE i64 offset(Group group, u32 tile, u32 position) const {
    i64 offset = 0;
    bool inside = true;
#pragma unroll 1
    for (u32 a = group.first_axis; a < group.end_axis; ++a) {
      const Axis& axis = axes[a];
      u32 index = axis.tiles.take_from(tile) * axis.tile.value + axis.tile.take_from(position);
      inside &= index < axis.extent;
#pragma unroll 1
      for (u32 m = axis.first_mode; m < axis.end_mode; ++m)
        offset += modes[m].extent.take_from(index) * modes[m].stride[ROLE];
    }
    return inside && tile == 0 && position == 0 ? offset : NOWHERE;
  }
};

// What the roles of a tiled kernel all need to know.
struct Tensors {
  Operands operands;
  u32 conjugate[4];
  Group m, n, k, l;
  IndexSpace<12, 48> space;
};

}  // namespace einfold
