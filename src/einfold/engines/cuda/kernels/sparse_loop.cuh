// Block-sparse problems that share little: copies, sums, dots, elementwise products and the tiniest sectors.
//
// A unit of work is a warp's. Each output has from 1 to 32 of its lanes, which share the terms.
#pragma once
#include "sectors.cuh"

namespace einfold {

template <class T, int RANK> struct SparseLoop {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = RANK <= 3 ? 6 : 2;
  using Params = SparseParams<RANK>;

  struct Output {
    Position<RANK> at[3];  // by Side
    u32 result;
  };

  DEVICE static Output locate(const Params& p, const Sector<RANK>& sector, i64 flat) {
    i64 row = 0, column = 0, batch = 0;
#pragma unroll 1
    for (int i = 0; flat; ++i) {
      u32 side = p.order[i];
      i64 size = side == FIRST ? sector.m.size : side == SECOND ? sector.n.size : sector.batch_size;
      i64 rest = flat < size ? 0 : flat / size, own = flat - rest * size;
      row += side == FIRST ? own : 0, column += side == SECOND ? own : 0, batch += side == BATCH ? own : 0;
      flat = rest;
    }
    auto m = p.rows.find(sector.m, row), n = p.columns.find(sector.n, column);
    return {{p.rows.position(sector.m, m), p.columns.position(sector.n, n), sector.batch.position(batch, p.batch_rank)},
            sector.first_result + m.piece * sector.result_step[FIRST] + n.piece * sector.result_step[SECOND]};
  }

  // One block of an operand, at one output.
  struct Line {
    const Block<RANK>& block;
    const T* start;
    bool has_factor, is_conjugated;

    DEVICE Line(const Params& p, Role role, const Output& output, u32 term)
        : block(p.blocks[role][output.at[role].block + p.terms[role].pieces[term].block]),
          start(p.template start_of<T>(role, block) + output.at[role].offset(block.stride[FIRST]) +
                output.at[BATCH].offset(block.stride[BATCH])),
          has_factor(p.has_factors >> role & 1), is_conjugated(p.operands.is_conjugated(role)) {}

    DEVICE T operator[](const Position<RANK>& k) const { return start[k.offset(block.stride[SECOND])]; }
    DEVICE T finished(T x) const { return conjugate_if(is_conjugated, has_factor ? block.scaled(x) : x); }
  };

  DEVICE static T sum_of_terms(const Params& p, const Span& span, const Output& output, i64 k, i64 end, u32 step) {
    constexpr int AT_ONCE = 4;
    const Pieces<RANK>& terms = p.terms[A];
    T sum = k < end ? neutral<T>() : T{};
    while (k < end) {
      auto place = terms.find(span, k);
      u32 term = span.first + place.piece, flat = place.flat;
      u32 last = u32(lesser(terms.starts[term + 1] - terms.starts[term], flat + end - k) - 1);
      Piece<RANK> extents = terms.pieces[term];
      Line a(p, A, output, term), b(p, p.blocks[B] ? B : A, output, term);
      auto add = [&](auto count) {
        T from_a[count.value], from_b[count.value];
        for (int i = 0; i < count.value; ++i, flat += step) {
          Position<RANK> at = extents.position(flat, terms.rank);
          from_a[i] = a[at], from_b[i] = p.blocks[B] ? b[at] : T{};
        }
        for (int i = 0; i < count.value; ++i)
          sum = p.blocks[B] ? add_term<T>(sum, a.finished(from_a[i]), b.finished(from_b[i]))
                            : plus(sum, a.finished(from_a[i]));
      };
#pragma unroll 1
      while (flat + (AT_ONCE - 1) * step <= last) add(Constant<AT_ONCE>{});
#pragma unroll 1
      while (flat <= last) add(Constant<1>{});
      k += flat - place.flat;
    }
    return sum;
  }

  DEVICE static T sum_over_lanes(T sum, u32 lanes) {
    for (u32 apart = lanes / 2; apart; apart /= 2) {
      auto words = bit_cast<Vector<i32, sizeof(T) / 4>>(sum);
      for (i32& word : words.at) word = ptx::from_lane(word, ptx::thread_index() % WARP ^ apart);
      sum = plus(sum, bit_cast<T>(words));
    }
    return sum;
  }

  DEVICE static void store(const Params& p, const Output& output, T sum) {
    auto address = [&](Role role) {
      const Block<RANK>& block = p.blocks[role][output.result];
      T* at = p.template start_of<T>(role, block);
      for (int side = FIRST; side <= BATCH; ++side) at += output.at[side].offset(block.stride[side]);
      return at;
    };
    sum = scale(p.template alpha<T>(), sum);
    *address(D) = p.blocks[C] ? p.plus_addend(sum, p.blocks[C][output.result], address(C)) : sum;
  }

  DEVICE static void run(const Params& p) {
    u32 unit = ptx::block_index() * (THREADS / WARP) + ptx::warp_index(), lane = ptx::thread_index() % WARP;
    p.operands.wait_for_turn();
    if (unit >= p.first_units[p.sector_count]) return;
    const Sector<RANK>& sector = p.sector_of(unit);
    u32 lanes = sector.tile[SECOND], splits = sector.splits, split = p.adds_partials ? 0 : unit % splits;
    i64 first = i64(p.adds_partials ? unit : unit / splits) * sector.tile[FIRST];
    i64 end = lesser(first + sector.tile[FIRST], sector.m.size * sector.n.size * sector.batch_size);
    i64 first_k = split * sector.split_depth, end_k = lesser(first_k + sector.split_depth, sector.k.size);
    T* partials = reinterpret_cast<T*>(p.operands.partials + sector.first_partial);
#pragma unroll 1
    for (; first < end; first += WARP / lanes) {
      i64 flat = first + lane / lanes;
      Output output = locate(p, sector, lesser(flat, end - 1));
      T sum{};
      if (p.adds_partials)
        for (u32 i = lane % lanes; i < splits && flat < end; i += lanes) sum = plus(sum, partials[flat * splits + i]);
      else sum = sum_of_terms(p, sector.k, output, first_k + lane % lanes, end_k, lanes);
      sum = sum_over_lanes(sum, lanes);
      if (flat >= end || lane % lanes) continue;
      if (splits > 1 && !p.adds_partials) partials[flat * splits + split] = sum;
      else store(p, output, sum);
    }
  }
};

}  // namespace einfold
