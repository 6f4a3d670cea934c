// Block-sparse problems that share little: copies, sums, dots, elementwise products and the tiniest sectors.
//
// A unit of work is a warp's. Each output has from 1 to 32 of its lanes, which share the terms.
#pragma once
#include "sectors.cuh"

namespace einfold {

template <class T, int RANK> struct SparseLoop {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = RANK <= 3 ? 4 : 2;
  using Params = SparseParams<RANK>;
  static constexpr int AT_ONCE = 4;  // loads of each operand that a lane has in flight

  // A lane's way through one piece.
  struct Run {
    Piece<RANK> piece;
    u32 rank, at, last;

    // Calls take(count) for batches of places, each of which it gets from `next`.
    template <class Take> DEVICE void in_batches(u32 step, Take take) {
#pragma unroll 1
      while (at + (AT_ONCE - 1) * step <= last) take(Constant<AT_ONCE>{});
#pragma unroll 1
      while (at <= last) take(Constant<1>{});
    }

    DEVICE Position<RANK> next(u32 step) { return piece.position((at += step) - step, rank); }
  };

  DEVICE static Run run_from(const Pieces<RANK>& pieces, u32 piece, u32 at, i64 most) {
    return {pieces.pieces[piece], pieces.rank, at, u32(lesser<i64>(pieces.size(piece), at + most) - 1)};
  }

  struct Output {
    Position<RANK> at[3];  // by Side
    u32 result;
    Run run;  // along D's fastest side
  };

  // If it `runs`, the position along that side is left at 0, and the run has at most so many places.
  DEVICE static Output locate(const Params& p, const Sector<RANK>& sector, i64 flat, i64 runs = 0) {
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
    Run run{sector.batch, p.batch_rank, u32(batch), u32(lesser(sector.batch_size, batch + runs) - 1)};
    if (runs && p.order[0] == FIRST) run = run_from(p.rows, sector.m.first + m.piece, m.flat, runs), m.flat = 0;
    else if (runs && p.order[0] == SECOND)
      run = run_from(p.columns, sector.n.first + n.piece, n.flat, runs), n.flat = 0;
    else if (runs) batch = 0;
    return {{p.rows.position(sector.m, m), p.columns.position(sector.n, n), sector.batch.position(batch, p.batch_rank)},
            sector.first_result + m.piece * sector.result_step[FIRST] + n.piece * sector.result_step[SECOND], run};
  }

  // The elements of one block along one of its sides, or a single element if `side` is NO_SIDE.
  static constexpr int NO_SIDE = -1;
  struct Line {
    const Block<RANK>* block;
    T* start;
    i32 stride[RANK];

    DEVICE Line(const Params& p, Role role, const Output& output, u32 term, int side) {
      bool is_operand = role <= B;
      if (!p.blocks[role]) return;
      const Position<RANK>& first = output.at[role == B ? SECOND : FIRST];
      block = p.blocks[role] + (is_operand ? first.block + p.terms[role].pieces[term].block : output.result);
      start = p.template start_of<T>(role, *block) + first.offset(block->stride[FIRST]);
      if (!is_operand) start += output.at[SECOND].offset(block->stride[SECOND]);
      if (p.batch_rank) start += output.at[BATCH].offset(block->stride[BATCH]);
      for (int mode = 0; mode < RANK; ++mode) stride[mode] = side == NO_SIDE ? 0 : block->stride[side][mode];
    }

    DEVICE T* operator+(const Position<RANK>& at) const { return start + at.offset(stride); }
  };

  DEVICE static T plus_term(const Params& p, T sum, const Line& a, T from_a, const Line& b, T from_b) {
    from_a = p.finished(A, *a.block, from_a);
    return p.blocks[B] ? add_term<T>(sum, from_a, p.finished(B, *b.block, from_b)) : plus(sum, from_a);
  }

  DEVICE static void store(const Params& p, const Line& c, const Line& d, const Position<RANK>& at, T sum) {
    sum = scale(p.template alpha<T>(), sum);
    *(d + at) = p.blocks[C] ? p.plus_addend(sum, *c.block, c + at) : sum;
  }

  DEVICE static T sum_of_terms(const Params& p, const Span& span, const Output& output, i64 k, i64 end, u32 step) {
    T sum = k < end ? neutral<T>() : T{};
    while (k < end) {
      auto place = p.terms[A].find(span, k);
      Run run = run_from(p.terms[A], span.first + place.piece, place.flat, end - k);
      Line a(p, A, output, span.first + place.piece, SECOND), b(p, B, output, span.first + place.piece, SECOND);
      run.in_batches(step, [&](auto count) {
        T from_a[count.value], from_b[count.value];
        for (int i = 0; i < count.value; ++i) {
          Position<RANK> at = run.next(step);
          from_a[i] = *(a + at), from_b[i] = p.blocks[B] ? *(b + at) : T{};
        }
        for (int i = 0; i < count.value; ++i) sum = plus_term(p, sum, a, from_a[i], b, from_b[i]);
      });
      k += run.at - place.flat;
    }
    return sum;
  }

  // For sums of one term. A lane finds its blocks once for all its outputs in them.
  DEVICE static void map_elements(const Params& p, const Sector<RANK>& sector, i64 flat, i64 end) {
    int side = p.order[0], in_a = side == SECOND ? NO_SIDE : side, in_b = side == BATCH ? BATCH : side - 1;
    u32 term = sector.k.first + p.terms[A].find(sector.k, 0).piece;
    while (flat < end) {
      Output output = locate(p, sector, flat, end - flat);
      Line a(p, A, output, term, in_a), b(p, B, output, term, in_b), c(p, C, output, 0, side), d(p, D, output, 0, side);
      flat -= output.run.at;
      output.run.in_batches(WARP, [&](auto count) {
        Position<RANK> at[count.value];
        T from_a[count.value], from_b[count.value];
        for (int i = 0; i < count.value; ++i) {
          at[i] = output.run.next(WARP);
          from_a[i] = *(a + at[i]), from_b[i] = p.blocks[B] ? *(b + at[i]) : T{};
        }
        for (int i = 0; i < count.value; ++i)
          store(p, c, d, at[i], plus_term(p, neutral<T>(), a, from_a[i], b, from_b[i]));
      });
      flat += output.run.at;
    }
  }

  DEVICE static T sum_over_lanes(T sum, u32 lanes) {
    for (u32 apart = lanes / 2; apart; apart /= 2) {
      auto words = bit_cast<Vector<i32, sizeof(T) / 4>>(sum);
      for (i32& word : words.at) word = ptx::from_lane(word, ptx::thread_index() % WARP ^ apart);
      sum = plus(sum, bit_cast<T>(words));
    }
    return sum;
  }

  DEVICE static void run(const Params& p) {
    u32 unit = ptx::block_index() * (THREADS / WARP) + ptx::warp_index(), lane = ptx::thread_index() % WARP;
    p.prefetch_tables(ptx::block_index() * THREADS + ptx::thread_index());
    p.operands.wait_for_turn();
    if (unit >= p.first_units[p.sector_count]) return;
    const Sector<RANK>& sector = p.sector_of(unit);
    u32 lanes = sector.tile[SECOND], splits = sector.splits, split = p.adds_partials ? 0 : unit % splits;
    i64 first = i64(p.adds_partials ? unit : unit / splits) * sector.tile[FIRST];
    i64 end = lesser(first + sector.tile[FIRST], sector.results());
    if (sector.k.size == 1) return map_elements(p, sector, first + lane, end);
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
      else store(p, {p, C, output, 0, NO_SIDE}, {p, D, output, 0, NO_SIDE}, {}, sum);
    }
  }
};

}  // namespace einfold
