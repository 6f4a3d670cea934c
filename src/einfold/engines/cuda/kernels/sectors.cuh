// The tables of a block-sparse product, which bind/sparse_tables.py mirrors, and the way from a position to an address.
//
// A sector is one dense product whose rows, columns and terms are each made of pieces of many blocks. Nothing is
// listed for each tile: a thread finds its sector, and then its piece, by binary search.
#pragma once
#include "operands.cuh"

namespace einfold {

// The last of `count` ascending values that is not above `wanted`.
template <class T> DEVICE u32 last_not_above(const T* values, u32 count, T wanted) {
  u32 low = 0;
  for (; count > 1; count -= count / 2)
    if (values[low + count / 2] <= wanted) low += count / 2;
  return low;
}

// A place along M, N, K or L. The `block` of a row plus that of a term is an index into A's table, and so on.
template <int RANK> struct alignas(16) Position {
  u32 block, index[RANK];

  DEVICE i32 offset(const i32 (&stride)[RANK]) const {
    i32 sum = 0;
#pragma unroll
    for (int mode = 0; mode < RANK; ++mode) sum += i32(index[mode]) * stride[mode];
    return sum;
  }

  // Given that `later` is at most so many places on: whether it is, with no end of a piece or a mode in between.
  DEVICE bool is_before(const Position& later, u32 places) const {
    return (later.block == block) & (later.index[0] == index[0] + places);
  }
};

template <int RANK> struct alignas(16) Piece {
  u32 block, extent[RANK];

  DEVICE Position<RANK> position(u32 flat, u32 rank) const {
    Position<RANK> found{block};
#pragma unroll
    for (int mode = 0; mode < RANK; ++mode) {
      u32 rest = mode + 1 < rank ? flat / extent[mode] : 0;
      found.index[mode] = flat - rest * extent[mode], flat = rest;
    }
    return found;
  }
};

// A sector's share of the pieces along M, N or K.
struct Span {
  i64 size;
  u32 first, count;
};

template <int RANK> struct Pieces {
  const i64* starts;
  const Piece<RANK>* pieces;
  u32 rank;

  // Which of the span's pieces has this place, and where in that piece it is.
  struct Place { u32 piece, flat; };
  DEVICE Place find(const Span& span, i64 at) const {
    const i64* own = starts + span.first;
    u32 piece = last_not_above(own, span.count, own[0] + at);
    return {piece, u32(own[0] + at - own[piece])};
  }

  DEVICE u32 size(u32 piece) const { return starts[piece + 1] - starts[piece]; }

  DEVICE Position<RANK> position(const Span& span, Place place) const {
    return Piece<RANK>(pieces[span.first + place.piece]).position(place.flat, rank);
  }
};

// The groups of a tensor's modes. A has M then K, B has N then K, and C and D have M then N.
enum Side { FIRST, SECOND, BATCH };

template <int RANK> struct alignas(16) Block {
  i64 offset;  // in bytes; NOWHERE for a block that C lacks
  i32 stride[3][RANK];
  Complex<double> factor;

  // The kernels conjugate after this, so the table has the conjugate of the factor where they do.
  template <class T> DEVICE T scaled(T x) const { return scale(convert<T>(factor), x); }
};

// A unit of work is a tile, or a run of outputs, with one of `splits` ranges of K.
template <int RANK> struct alignas(16) Sector {
  Span m, n, k;
  Piece<RANK> batch;
  i64 batch_size, split_depth, first_partial;
  u32 first_result, result_step[2];  // D's block is the first, plus the row's and the column's pieces times these
  u32 splits;
  u32 tile[2], tiles[2];  // by Side. The loop kernel has its outputs for each unit, and its lanes for each output.

  DEVICE i64 results() const { return batch_size * m.size * n.size; }
};

template <int RANK> struct SparseParams {
  Operands operands;
  const u32* first_units;
  const Sector<RANK>* sectors;
  const Block<RANK>* blocks[4];  // by Role; null for a tensor that the problem lacks
  Pieces<RANK> rows, columns, terms[2];  // the last by Role: they differ only in `block`
  u32 sector_count, batch_rank;
  u32 has_factors;    // a bit for each Role
  u32 adds_partials;  // whether this is the launch that finishes the split sectors
  u32 fastest[4];     // by Role, the Side along which neighbouring threads should go; C has D's
  u32 order[3];       // all of D's sides, the fastest first

  // A search that went to DRAM at each step would take several microseconds. The pieces' starts are the first table.
  DEVICE void prefetch_tables(u32 thread) const {
    const char* line = reinterpret_cast<const char*>(rows.starts) + 128 * u64(thread);
    if (line <= reinterpret_cast<const char*>(sectors + sector_count)) ptx::prefetch(line);
  }

  // Leaves in `unit` its number within the sector.
  DEVICE const Sector<RANK>& sector_of(u32& unit) const {
    u32 found = last_not_above(first_units, sector_count, unit);
    unit -= first_units[found];
    return sectors[found];
  }

  template <class T> DEVICE static T scalar(const u64 (&bits)[2]) {
    T value;
    memcpy(&value, bits, sizeof(T));
    return value;
  }

  template <class T> DEVICE T alpha() const { return scalar<T>(operands.alpha); }

  DEVICE bool has_factor(Role role) const { return has_factors >> role & 1; }

  // What an element that was read stands for.
  template <class T> DEVICE T finished(Role role, const Block<RANK>& block, T x) const {
    return conjugate_if(operands.is_conjugated(role), has_factor(role) ? block.scaled(x) : x);
  }

  template <class T> DEVICE T plus_addend(T sum, const Block<RANK>& block, const T* at) const {
    if (exists(block.offset)) sum = plus(sum, scale(scalar<T>(operands.beta), finished(C, block, *at)));
    return sum;
  }

  template <class T> DEVICE T* start_of(Role role, const Block<RANK>& block) const {
    return reinterpret_cast<T*>(operands.address[role] + block.offset);
  }
};

}  // namespace einfold
