// The kernel for small products and thin ones. Each warp has one tile, and loads it straight into registers.
//
// With no stages and no roles, a small product takes little more than one trip to memory, and a thin one has all of a
// multiprocessor's warps loading. A team of warps may share a tile and take its k-tiles in turn. Each lane locates
// one row, one column and one term, and the lanes pass those offsets round.
#pragma once
#include "fragments.cuh"

namespace einfold {

struct DirectParams {
  Operands operands;
  Divisor interleaved;  // so many problems take their tiles in turn
  Divisor column_tiles, row_tiles, blocks_per_slice;
  u32 tiles, log_team, slices;
  u32 columns_are_inner;  // in D
  VectorShape a, b;
  i64 slice_stride;  // unless it is 0, D is the partial sums of a parallel reduction
  FewModes<4> m, n, k, l;
};

template <class Element, class Sum, class Output, int ROWS, int COLUMNS, int DEPTH, int BLOCKS> struct Direct {
  using Params = DirectParams;
  using Sums = Sum[ROWS / 16][COLUMNS / 8][4];
  static constexpr int THREADS = 512, BLOCKS_PER_SM = BLOCKS, TERMS = DEPTH / 4;
  static constexpr int PITCH = COLUMNS + 1, STAGED = ROWS * PITCH;  // rows and columns both spread over the banks
  static_assert(ROWS <= WARP && COLUMNS <= WARP && DEPTH <= WARP);

  // A tile's rows or its columns. A lane has the one with its number, or the first again if that is past the edge.
  struct Side {
    Offsets offsets;
    u32 count, size, staged_at;
  };

  template <int SIZE> DEVICE static Side side_of(const FewModes<4>& group, u32 tile, u32 lane) {
    u32 count = lesser<u32>(group.size - tile * SIZE, SIZE);
    return {group.locate(tile * SIZE + (lane < count ? lane : 0)), count, SIZE};
  }

  // Visits the shape as a type. Only 16-bit types gain enough from more shapes to repay their compile.
  template <Role ROLE, int HIGH, class Visit> DEVICE static void with_vector_shape(VectorShape shape, Visit visit) {
    constexpr int DEEP = lesser<int>(16 / sizeof(Element), TERMS);
    if constexpr (DEEP > 1)
      if (shape.terms == DEEP) return visit(FixedShape<1, DEEP>{});
    if constexpr (is_half<Element> && HIGH > 1)
      if (shape.rows == HIGH) return visit(FixedShape<HIGH, 1>{});
    if constexpr (is_half<Element> && ROLE == A) {
      if (shape.terms == 2) return visit(FixedShape<1, 2>{});
      if constexpr (HIGH > 2)
        if (shape.rows == 2) return visit(FixedShape<2, 1>{});
    }
    visit(FixedShape<1, 1>{});
  }

  // Adds k-tiles first, first + step and so on. Each pair of vector shapes has its own copy of the loop.
  DEVICE static void add_up(Sums& sums, const Params& p, i32 in_a, i32 in_b, u32 first, u32 step, u32 end) {
    u32 lane = ptx::thread_index() % WARP;
    with_vector_shape<A, ROWS / 8>(p.a, [&](auto of_a) {
      with_vector_shape<B, COLUMNS / 8>(p.b, [&](auto of_b) {
        Fragment<Element, ROWS / 8, TERMS, decltype(of_a)> a(p.operands.address[A], in_a, lane);
        Fragment<Element, COLUMNS / 8, TERMS, decltype(of_b)> b(p.operands.address[B], in_b, lane);
        u32 mine = place_of<4>(lane % 4, lane / 4, greater(a.DEEP, b.DEEP));
#pragma unroll 1
        for (u32 k = first * DEPTH; k < end; k += step * DEPTH) {
          Offsets term = p.k.locate(k + mine);
          bool exists = k + mine < end;
          a.load(exists ? term.in[A] : PAST_THE_END, lane), b.load(exists ? term.in[B] : PAST_THE_END, lane);
#pragma unroll
          for (int i = 0; i < ROWS / 16; ++i)
#pragma unroll
            for (int j = 0; j < COLUMNS / 8; ++j) multiply<Element, TERMS>(sums[i][j], a, 2 * i, b, j, p.operands);
        }
      });
    });
  }

  DEVICE static void stage(const Sums& sums, Sum* staged, u32 lane) {
    Sum* mine = staged + lane / 4 * PITCH + lane % 4 * 2;
#pragma unroll
    for (int r = 0; r < ROWS / 8; ++r)
#pragma unroll
      for (int c = 0; c < COLUMNS / 4; ++c)
        mine[8 * r * PITCH + c / 2 * 8 + c % 2] = sums[r / 2][c / 2][r % 2 * 2 + c % 2];
  }

  template <class Visit> DEVICE static void for_each_role_in_epilogue(Visit visit) {
    visit(D);
    if constexpr (Output::READS_C) visit(C);
    if constexpr (Output::READS_SCALES) visit(SCALE_A), visit(SCALE_B);
  }

  template <int PARTS> DEVICE static Sum part_sum(const Sum* first) {
    if constexpr (PARTS == 1) return *first;
    else return plus(part_sum<PARTS / 2>(first), part_sum<PARTS / 2>(first + PARTS / 2 * STAGED));
  }

  // Adds the team's staged tiles and writes them out. A lane keeps to one place, and the team shares the lines.
  // It reads a BATCH of lines at once, from so many of the team's PARTS.
  template <int BATCH, int PARTS>
  DEVICE static void store(const Params& p, const Sum* staged, Side along, Side lines, u32 slice, u32 member) {
    u32 lane = ptx::thread_index_again() % WARP, place = lane & along.size - 1;
    u32 at_once = along.size == ROWS ? WARP / ROWS : WARP / COLUMNS, step = at_once << p.log_team;
    u32 my_line = along.size == ROWS ? lane / ROWS : lane / COLUMNS, end = place < along.count ? lines.count : 0;
    for_each_role_in_epilogue([&](Role role) {
      along.offsets.in[role] = ptx::from_lane(along.offsets.in[role], place);
    });
    staged += ptx::from_lane(along.staged_at, place);
    char* d = p.operands.address[D] + slice * p.slice_stride;
    Output output(p.operands);
#pragma unroll 1
    for (u32 first = member * at_once; first < lines.count; first += BATCH * step) {
      Sum sums[BATCH];
      const Sum* from[BATCH];
      i64 at[BATCH][ROLES];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        u32 line = lesser(first + my_line + i * step, lines.count - 1);
        from[i] = staged + ptx::from_lane(lines.staged_at, line), sums[i] = part_sum<PARTS>(from[i]);
        for_each_role_in_epilogue([&](Role role) {
          at[i][role] = along.offsets.in[role] + ptx::from_lane(lines.offsets.in[role], line);
        });
      }
#pragma unroll 1
      for (u32 part = PARTS; part < 1 << p.log_team; part += PARTS)
        for (int i = 0; i < BATCH; ++i) sums[i] = plus(sums[i], part_sum<PARTS>(from[i] + part * STAGED));
      auto write = [&](auto finish) {
        using Result = Raw<sizeof finish(0)>;
        Result results[BATCH];
        for (int i = 0; i < BATCH; ++i) results[i] = bit_cast<Result>(finish(i));
        for (int i = 0; i < BATCH; ++i) ptx::store_global(d + at[i][D], results[i], first + my_line + i * step < end);
      };
      if (p.slice_stride) write([&](int i) { return sums[i]; });
      else write([&](int i) { return output.finish(sums[i], at[i]); });
    }
  }

  DEVICE static void run(const Params& p) {
    u32 lane = ptx::thread_index() % WARP, warp = ptx::warp_index(), team = 1 << p.log_team, member = warp & team - 1;
    u32 slice = ptx::block_index(), block = p.blocks_per_slice.take_from(slice);
    u32 problem = (block * (ptx::block_size() / WARP) + warp) >> p.log_team;
    bool has_tile = problem < p.tiles;
    u32 among_interleaved = p.interleaved.take_from(problem);
    Side columns = side_of<COLUMNS>(p.n, p.column_tiles.take_from(problem), lane);
    Side rows = side_of<ROWS>(p.m, p.row_tiles.take_from(problem), lane);
    Offsets origin = p.l.locate(problem * p.interleaved.value + among_interleaved);
    for (int role = A; role < ROLES; ++role) (role == B ? columns : rows).offsets.in[role] += origin.in[role];

    ptx::follow_previous_kernel();
    Sums sums = {};
    u32 terms = has_tile ? p.k.size : 0;
    add_up(sums, p, rows.offsets.in[A], columns.offsets.in[B], slice * team + member, p.slices * team, terms);

    // The sums go through shared memory, where they are added up and get D's order.
    u32 thread = ptx::thread_index_again();  // the loop has no registers to keep these three in
    lane = thread % WARP, warp = ptx::uniform(thread / WARP), member = warp & team - 1;
    Sum* staged = reinterpret_cast<Sum*>(ptx::held(ptx::shared_memory())) + (warp - member) * STAGED;
    stage(sums, staged + member * STAGED, lane);
    ptx::sync_block();
    if (!has_tile) return;
    rows.staged_at = instruction_row(lane, is_half<Element> ? p.a.rows : 1) * PITCH;
    columns.staged_at = instruction_row(lane, is_half<Element> ? p.b.rows : 1);
    Side along = p.columns_are_inner ? columns : rows, lines = p.columns_are_inner ? rows : columns;
    if (team < 4) store<sizeof(Sum) == 16 ? 2 : 4, 1>(p, staged, along, lines, slice, member);
    else store<1, 4>(p, staged, along, lines, slice, member);
  }
};

}  // namespace einfold
