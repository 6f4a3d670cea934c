// Block-sparse products, a tile of a sector to a thread block. A tile and a stage may each span many pieces.
#pragma once
#include "sparse_loads.cuh"

namespace einfold {

// With two stages every warp copies and multiplies, and RESIDENT thread blocks hide each other's waits. With more,
// which needs Hopper, a producer warpgroup does the copying.
template <class T, class Product, int ROWS, int COLUMNS, int WARPS_M, int WARPS_N, int STAGES, int RESIDENT, int RANK>
struct SparseTiled {
  static constexpr int CONSUMERS = WARP * WARPS_M * WARPS_N, PRODUCERS = STAGES > 2 ? WARPGROUP : 0;
  static constexpr int THREADS = CONSUMERS + PRODUCERS, BLOCKS_PER_SM = RESIDENT;
  static constexpr int PRODUCER_REGISTERS = sizeof(T) == 16 ? 88 : is_complex<T> ? 104 : 120;  // of 3 x 168
  static_assert(!PRODUCERS || (THREADS == 3 * WARPGROUP && RESIDENT == 1), "the registers are shared out for that");
  using Params = SparseParams<RANK>;
  using Lines = SwizzledLines<T>;
  static constexpr int DEPTH = Lines::DEPTH, LOCATED = PRODUCERS ? PRODUCERS : 2 * DEPTH;
  static constexpr int B_IN_STAGE = Lines::BYTES * ROWS, STAGE_BYTES = Lines::BYTES * (ROWS + COLUMNS);
  static constexpr int PITCH = COLUMNS + 1;  // of the results, which take the stages' place

  using Tile = SparseTile<T, ROWS, COLUMNS, LOCATED, RANK>;
  using Own = Fragments<T, ROWS, COLUMNS, WARPS_M, WARPS_N>;
  using Sum = typename Product::template Accumulator<T>;
  using Accumulators = Sum[Own::DOWN][Own::ACROSS][4];

  struct alignas(128) Head {
    typename Tile::Positions positions;
    u64 full[STAGES], empty[STAGES];
  };
  DEVICE static Head& head() { return *reinterpret_cast<Head*>(ptx::shared_memory()); }
  DEVICE static u32 stage(u32 slot) { return sizeof(Head) + slot * STAGE_BYTES; }
  DEVICE static T& result(u32 row, u32 column) { return Lines::at(stage(0))[row * PITCH + column]; }
  DEVICE static void sync_consumers() { ptx::sync_scattered_team<1, CONSUMERS>(); }

  template <int TERMS, int ACROSS>
  DEVICE static void add(Accumulators& acc, const Params& p, const Own& own, u32 slot, u32 first) {
    u32 lane = ptx::thread_index() % WARP, k = first + Product::k_of(lane);
    u32 in_a = stage(slot) + Lines::offset(own.row + lane / 4, k);
    u32 in_b = stage(slot) + B_IN_STAGE + Lines::offset(own.column + Product::column_of(lane), k);
    Product::template add<Own, TERMS, ACROSS>(acc, {in_a, p.operands.is_conjugated(A)},
                                              {in_b, p.operands.is_conjugated(B)});
  }

  template <int ACROSS> DEVICE static void put_results(const Accumulators& acc, const Params& p, const Own& own) {
    u32 lane = ptx::thread_index_again() % WARP;
    T* first = &result(own.row + lane / 4, own.column + lane % 4 * 2);
    Sum alpha = convert<Sum>(p.template alpha<T>());
    sync_consumers();
#pragma unroll
    for (int i = 0; i < Own::DOWN; ++i)
#pragma unroll
      for (int j = 0; j < ACROSS; ++j)
        for (int v = 0; v < 4; ++v)
          first[(i * Own::ROW_STEP + v / 2 * 8) * PITCH + j * Own::COLUMN_STEP + v % 2] =
              convert<T>(scale(alpha, acc[i][j][v]));
  }

  DEVICE static void copy_and_multiply(const Tile& tile, const Own& own) {
    Accumulators acc = {};
    WalkingLoader<Tile, A, THREADS, 8> a{tile};
    WalkingLoader<Tile, B, THREADS, 8> b{tile};
#pragma unroll 1
    for (i32 done = -DEPTH, full = 1; done < tile.depth; done += DEPTH, full ^= 1) {
      i32 next = done + DEPTH;
      ptx::wait_for_copies<0>();
      if (tile.p.has_factors && done >= 0)
        a.apply_factors(stage(full), done), b.apply_factors(stage(full) + B_IN_STAGE, done);
      if (done >= 0) ptx::sync_block();
      if (next < tile.depth)
        a.template copy<4>(stage(!full), next), b.template copy<4>(stage(!full) + B_IN_STAGE, next);
      ptx::commit_copies();
      if ((next + DEPTH) % LOCATED == 0) tile.template locate_terms<THREADS>(next + DEPTH);
      if (done < 0) continue;
      own.with_across([&](auto across) {
#pragma unroll 1
        for (int k = 0; k < DEPTH && done + k < tile.depth; k += 8) add<8, across.value>(acc, tile.p, own, full, k);
      });
    }
    put_results<Own::ACROSS>(acc, tile.p, own);
  }

  // Calls step(slot, parity of the pass round the stages, terms before).
  template <class Step> DEVICE static void for_each_stage(i32 depth, Step step) {
    u32 slot = 0, parity = 0;
#pragma unroll 1
    for (i32 done = 0; done < depth; done += DEPTH) {
      step(slot, parity, done);
      if (++slot == STAGES) slot = 0, parity ^= 1;
    }
  }

  // With factors, a stage is scaled and handed over while the next one's copies are under way.
  DEVICE static void produce(const Tile& tile) {
    SteadyLoader<Tile, A, PRODUCERS> a{tile};
    SteadyLoader<Tile, B, PRODUCERS> b{tile};
    static_assert(STAGES * DEPTH <= LOCATED / 2, "a stage's positions must last until it is handed over");
    typename Tile::LastTerm last;
    bool has_factors = tile.p.has_factor(A) || tile.p.has_factor(B);
    for_each_stage(tile.depth + (has_factors && tile.depth) * DEPTH, [&](u32 slot, u32 parity, i32 done) {
      auto of_a = a.last_copied();
      auto of_b = b.last_copied();
      if (done < tile.depth) {
        if (done % LOCATED == LOCATED / 2) tile.template locate_terms<PRODUCERS>(done + LOCATED / 2, last);
        if (done % LOCATED == 0) ptx::sync_team<2, PRODUCERS>();
        ptx::wait(head().empty + slot, !parity);
        a.copy(stage(slot), done), b.copy(stage(slot) + B_IN_STAGE, done);
      }
      if (!has_factors) return ptx::arrive_after_copies(head().full + slot);
      ptx::commit_copies(), ptx::wait_for_copies<1>();
      if (!done) return;
      u32 before = (slot ? slot : STAGES) - 1;
      a.apply_factors(stage(before), done - DEPTH, of_a);
      b.apply_factors(stage(before) + B_IN_STAGE, done - DEPTH, of_b);
      ptx::arrive(head().full + before);
    });
    ptx::commit_copies(), ptx::wait_for_copies<0>();
  }

  template <int ACROSS> DEVICE static void consume(const Tile& tile, const Own& own) {
    Accumulators acc = {};
    for_each_stage(tile.depth, [&](u32 slot, u32 parity, i32) {
      ptx::wait(head().full + slot, parity);
      add<DEPTH, ACROSS>(acc, tile.p, own, slot, 0);
      ptx::arrive(head().empty + slot);
    });
    put_results<ACROSS>(acc, tile.p, own);
  }

  DEVICE static void find_results(const Tile& tile) {
    Own own(ptx::warp_index(), tile.columns);
    if constexpr (PRODUCERS) own.with_across([&](auto across) { consume<across.value>(tile, own); });
    else copy_and_multiply(tile, own);
  }

  // A split sector has a matrix of partial sums for each range of K. A thread takes every ROW_STEP-th of a column.
  static constexpr int ROW_STEP = CONSUMERS / COLUMNS;
  DEVICE static T* partial(const Tile& tile, u32 split, u32 row, u32 column) {
    const Sector<RANK>& sector = *tile.sector;
    T* first = reinterpret_cast<T*>(tile.p.operands.partials + sector.first_partial);
    return first + (split * sector.results() + tile.first_result + row * sector.n.size + column);
  }

  DEVICE static void store_partials(const Tile& tile) {
    u32 row = ptx::thread_index() / COLUMNS, column = ptx::thread_index() % COLUMNS;
    T* to = partial(tile, tile.split, row, column);
    i64 step = ROW_STEP * tile.sector->n.size;
    for (; row < tile.rows && column < tile.columns; row += ROW_STEP, to += step) *to = result(row, column);
  }

  DEVICE static void add_partials(const Tile& tile) {
    constexpr int AT_ONCE = sizeof(T) == 16 ? 2 : 4;  // rows, and ranges
    u32 splits = tile.sector->splits, column = ptx::thread_index() % COLUMNS;
    i64 step = ROW_STEP * tile.sector->n.size, apart = tile.sector->results();
#pragma unroll 1
    for (u32 row = ptx::thread_index() / COLUMNS; row < tile.rows && column < tile.columns; row += AT_ONCE * ROW_STEP) {
      const T* from = partial(tile, 0, row, column);
      T sums[AT_ONCE] = {}, parts[AT_ONCE][AT_ONCE];
#pragma unroll 1
      for (u32 split = 0; split < splits; split += AT_ONCE, from += AT_ONCE * apart) {
        for (int i = 0; i < AT_ONCE; ++i)
          for (int s = 0; s < AT_ONCE; ++s)
            parts[i][s] = row + i * ROW_STEP < tile.rows && split + s < splits ? from[i * step + s * apart] : T{};
        for (int i = 0; i < AT_ONCE; ++i)
          for (T part : parts[i]) sums[i] = plus(sums[i], part);
      }
      for (int i = 0; i < AT_ONCE; ++i)
        if (row + i * ROW_STEP < tile.rows) result(row + i * ROW_STEP, column) = sums[i];
    }
  }

  DEVICE static void store(const Tile& tile) {
    const Params& p = tile.p;
    tile.template locate_results<CONSUMERS>();
    sync_consumers();
    if (tile.sector->splits > 1 && !p.adds_partials) return store_partials(tile);
    auto walk = [&](Role role, auto visit) {
      tile.template walk<CONSUMERS, 4, ROWS, COLUMNS>(role, {Tile::lines(FIRST), tile.rows},
                                                      {Tile::lines(SECOND), tile.columns},
                                                      [](u32 i, u32 j) { return result(i, j); }, visit);
    };
    if (p.blocks[C])
      walk(C, [&](u32 i, u32 j, T sum, auto& block, T* c) { result(i, j) = p.plus_addend(sum, block, c); });
    walk(D, [](u32, u32, T sum, auto&, T* d) { *d = sum; });
  }

  DEVICE static void run(const Params& p) {
    p.prefetch_tables(ptx::block_index() * THREADS + ptx::thread_index());
    Tile tile = Tile::found(p, THREADS);
    if (!PRODUCERS || ptx::thread_index() >= CONSUMERS) tile.template locate_terms<PRODUCERS ? PRODUCERS : THREADS>(0);
    if (u32 slot = ptx::thread_index(); PRODUCERS && slot < STAGES)
      ptx::barrier_init(head().full + slot, PRODUCERS), ptx::barrier_init(head().empty + slot, CONSUMERS);
    p.operands.wait_for_turn();
    ptx::sync_block();
    if constexpr (PRODUCERS) {
      if (ptx::warpgroup_index() == 2) return ptx::shrink_registers<PRODUCER_REGISTERS>(), produce(Tile::again(p));
      ptx::grow_registers<(504 - PRODUCER_REGISTERS) / 2>();
    }
    if (p.adds_partials) add_partials(Tile::again(p));
    else find_results(Tile::again(p));
    store(Tile::again(p));
  }
};

}  // namespace einfold
