// The epilogue that multiplies a tile by a matrix, element by element, and adds each row up: a closing dot.
//
// The consumers read the matrix themselves, as the tile is too large to stage beside it. The storers find its offsets
// and bring it into L2 just before, and then add up what the columns of warps have left in the one chunk.
#pragma once
#include "epilogue.cuh"

namespace einfold {

// The matrix is SCALE_A. D has one element for all of a tile's columns.
template <class Mainloop, class Output> struct DotEpilogue {
  using Params = EpilogueParams;
  using Sum = typename Mainloop::Accumulator;
  static constexpr bool HAS_BROADCASTS = true, STAGES_C = false;  // the tables are handed over as broadcasts are
  static constexpr int ROWS = Mainloop::ROWS, COLUMNS = Mainloop::COLUMNS, WARP_COLUMNS = Mainloop::COLUMN_STEP / 8;

  using Element = typename Output::template Element<SCALE_A>;
  static constexpr bool PAIRS_FIT = sizeof(Element) <= 8;  // in one load. The parameters' vector width is the matrix's.

  // The matrix's offsets: those of the rows, which include the problem's, and then those of the columns.
  DEVICE static i64* table(const Params& p, const Ring& ring) {
    return reinterpret_cast<i64*>(ring.shared + p.tables_at);
  }

  // It runs among the producers, and tells the storers when to prefetch. L2 would not keep the matrix for a whole tile.
  struct Pacer {
    static constexpr u32 LEAD = 4;  // k-tiles before the last is loaded
    u32 near_end;

    DEVICE void begin(const Work& work, u32) { near_end = work.end_k - lesser(LEAD, work.end_k); }
    DEVICE u32 seek(const Work& work, u32) const { return work.end_k; }
    DEVICE void load(char*, u64*, u32 k) const {
      if (k == near_end) meet();
    }

    DEVICE static void meet() { ptx::sync_scattered_team<4, 2 * WARPGROUP>(); }
  };

  struct Stager {
    const Params& p;
    const Tensors& tensors;
    Ring chunks, tables;

    DEVICE Stager(const Params& p, const Tensors& tensors, u32)
        : p(p), tensors(tensors), chunks(p.chunks), tables(p.broadcasts) {}

    DEVICE void pass() {}  // K is never split

    template <class Work> DEVICE void stage(const Accumulators<Mainloop>& acc, const Work&) {
      u32 thread = ptx::thread_index_again(), lane = thread % WARP, warp = thread / WARP % 8;
      const i64* of_columns = table(p, tables) + ROWS + Mainloop::first_column(warp) + lane % 4 * 2;
      tables.wait_until_full(), tables.advance();
#pragma unroll
      for (int i = 0; i < Mainloop::ROW_BLOCKS * 2; ++i) {
        u32 row = Mainloop::first_row(warp) + lane / 4 + i / 2 * Mainloop::ROW_STEP + i % 2 * 8;
        i64 of_row = table(p, tables)[row];
        Sum sum = PAIRS_FIT && p.d.vector_width > 1 ? add_row<1 + PAIRS_FIT>(acc[i / 2], i % 2 * 2, of_row, of_columns)
                                                    : add_row<1>(acc[i / 2], i % 2 * 2, of_row, of_columns);
        for (u32 distance = 1; distance < 4; distance *= 2) sum = plus(sum, from_lane(sum, lane ^ distance));
        if (lane % 4 == 0) reinterpret_cast<Sum*>(chunks.data())[warp % WARP_COLUMNS * ROWS + row] = sum;
      }
      ptx::arrive(chunks.full()), chunks.advance();
    }

    // A column past the edge is left out, and not multiplied by zero: an Inf in A has made it NaN.
    template <int WIDTH, int BLOCKS>
    DEVICE Sum add_row(const Sum (&blocks)[BLOCKS][4], int first, i64 of_row, const i64* of_columns) const {
      constexpr int BATCH = lesser<int>(2 * BLOCKS, 128 / sizeof(Sum));
      static_assert(2 * BLOCKS % BATCH == 0);
      Vector<Element, WIDTH> factors[BATCH / WIDTH];
      Sum sums[2] = {};
      auto offset = [&](int v) { return of_row + of_columns[v / 2 * Mainloop::COLUMN_STEP + v % 2]; };
#pragma unroll
      for (int done = 0; done < 2 * BLOCKS; done += BATCH) {
#pragma unroll
        for (int v = 0; v < BATCH; v += WIDTH) factors[v / WIDTH] = read<WIDTH>(offset(done + v));
        ptx::keep_order();  // or ptxas would wait for a few loads at a time
#pragma unroll
        for (int v = 0; v < BATCH; ++v) {
          if (!exists(offset(done + v - v % WIDTH))) continue;
          Sum factor = convert<Sum>(factors[v / WIDTH].at[v % WIDTH]);
          factor = conjugate_if(tensors.operands.is_conjugated(SCALE_A), factor);
          sums[v % 2] = plus(sums[v % 2], times(blocks[(done + v) / 2][first + v % 2], factor));
        }
      }
      return plus(sums[0], sums[1]);
    }

    template <int WIDTH> DEVICE Vector<Element, WIDTH> read(i64 offset) const {
      if (!exists(offset)) return {};
      return *reinterpret_cast<const Vector<Element, WIDTH>*>(tensors.operands.address[SCALE_A] + offset);
    }

    DEVICE static Sum from_lane(Sum value, u32 lane) {
      auto words = bit_cast<Vector<i32, sizeof(Sum) / 4>>(value);
      for (i32& word : words.at) word = ptx::from_lane(word, lane);
      return bit_cast<Sum>(words);
    }
  };

  // A thread has one row and one column.
  template <int THREADS, bool> struct Storer {
    static_assert(ROWS == THREADS && COLUMNS <= THREADS);

    const Params& p;
    const Tensors& tensors;
    Ring chunks, tables;
    u32 thread = ptx::thread_index() % THREADS;

    DEVICE Storer(const Params& p, const Tensors& tensors)
        : p(p), tensors(tensors), chunks(p.chunks), tables(p.broadcasts) {}

    DEVICE void store(const Work& work) {
      const auto& space = tensors.space;
      i64* offsets = table(p, tables);
      i64 of_row = work.origin<SCALE_A>(tensors) + space.offset<SCALE_A>(tensors.m, work.m, thread);
      offsets[thread] = of_row;
      if (thread < COLUMNS) offsets[ROWS + thread] = space.offset<SCALE_A>(tensors.n, work.n, thread);
      ptx::arrive(tables.full());
      tables.wait_until_full(), tables.advance();
      Pacer::meet();
      prefetch(of_row, offsets + ROWS);
      i64 in_d = work.origin<D>(tensors) + space.offset<D>(tensors.m, work.m, thread);
      in_d += space.offset<D>(tensors.n, work.n, 0);

      chunks.wait_until_full();
      const Sum* parts = reinterpret_cast<const Sum*>(chunks.data()) + thread;
      Sum sum = parts[0];
      for (int i = 1; i < WARP_COLUMNS; ++i) sum = plus(sum, parts[i * ROWS]);
      if (exists(in_d))
        *reinterpret_cast<Sum*>(tensors.operands.address[D] + in_d) = scale(Output(tensors.operands).alpha, sum);
      chunks.advance();
      ptx::sync_team<2, THREADS>();  // the others may still be prefetching from the table
    }

    // The threads take every few columns in turn, which reaches all of it whichever way the matrix is contiguous.
    DEVICE void prefetch(i64 of_row, const i64* of_columns) const {
      constexpr u32 STEP = lesser<u32>(64 / sizeof(Element), 16);  // L2 fetches 64 bytes at a time
#pragma unroll 4
      for (u32 column = thread % STEP; column < COLUMNS; column += STEP)
        if (i64 offset = of_row + of_columns[column]; exists(offset))
          ptx::prefetch(tensors.operands.address[SCALE_A] + offset);
    }
  };
};

}  // namespace einfold
