// Block-sparse products, a tile of a sector to a thread block. A tile and a stage may each span many pieces.
//
// Blocks have any strides and no alignment, so elements are copied one by one. The f64 tensor cores are slow enough
// to leave time for that.
#pragma once
#include "sectors.cuh"
#include "sparse_products.cuh"

namespace einfold {

template <class T, class Product, int ROWS, int COLUMNS, int WARPS_M, int WARPS_N, int STAGES, int RESIDENT, int RANK>
struct SparseTiled {
  static constexpr int THREADS = WARP * WARPS_M * WARPS_N, BLOCKS_PER_SM = RESIDENT;
  using Params = SparseParams<RANK>;
  using Lines = SwizzledLines<T>;
  using Own = Fragments<T, ROWS, COLUMNS, WARPS_M, WARPS_N>;
  using Sum = typename Product::template Accumulator<T>;
  using Accumulators = Sum[Own::DOWN][Own::ACROSS][4];
  using At = Position<RANK>;

  static constexpr int DEPTH = Lines::DEPTH, STAGE_BYTES = 128 * (ROWS + COLUMNS);
  static constexpr int LOCATED = 4 * DEPTH;  // terms at a time
  static constexpr int PITCH = COLUMNS + 1;  // of the results, which take the stages' place
  static constexpr int BAND = 16;            // columns of tiles that run together, to share their loads in L2
  static_assert(2 <= STAGES && STAGES <= 5, "a stage's positions must last until it has arrived");

  struct alignas(128) Positions {
    At lines[ROWS + COLUMNS], terms[2][2 * LOCATED], batch;
    u32 results[ROWS + COLUMNS];  // each line's part of the number of D's block
  };

  struct Tile {
    const Sector<RANK>& sector;
    u32 number, split, batch, rows, columns;
    i64 first_row, first_column;
  };

  DEVICE static Positions& positions() { return *reinterpret_cast<Positions*>(ptx::shared_memory()); }
  DEVICE static u32 stage(u32 slot) { return sizeof(Positions) + slot * STAGE_BYTES; }
  DEVICE static T* staged_results() { return reinterpret_cast<T*>(ptx::shared_memory() + stage(0)); }

  DEVICE static Tile own_tile(const Params& p) {
    u32 unit = ptx::block_index();
    const Sector<RANK>& sector = p.sector_of(unit);
    u32 down = sector.tiles[FIRST], across = sector.tiles[SECOND], count = down * across * u32(sector.batch_size);
    u32 number = unit % count, in_matrix = number % (down * across);
    u32 band = in_matrix / down / BAND * BAND, width = lesser<u32>(BAND, across - band), in_band = in_matrix - band * down;
    i64 row = i64(in_band / width) * sector.tile[FIRST], column = i64(band + in_band % width) * sector.tile[SECOND];
    u32 rows = lesser<i64>(sector.tile[FIRST], sector.m.size - row);
    u32 columns = lesser<i64>(sector.tile[SECOND], sector.n.size - column);
    return {sector, number, unit / count, number / (down * across), rows, columns, row, column};
  }

  // Positions past an edge repeat the last one.
  DEVICE static void locate_lines(const Params& p, const Tile& tile) {
#pragma unroll 1
    for (u32 line = ptx::thread_index(); line < ROWS + COLUMNS; line += THREADS) {
      bool is_row = line < ROWS;
      const Pieces<RANK>& pieces = is_row ? p.rows : p.columns;
      const Span& span = is_row ? tile.sector.m : tile.sector.n;
      auto place = pieces.find(span, is_row ? tile.first_row + lesser(line, tile.rows - 1)
                                            : tile.first_column + lesser(line - ROWS, tile.columns - 1));
      positions().lines[line] = pieces.position(span, place);
      positions().results[line] = place.piece * tile.sector.result_step[!is_row] + is_row * tile.sector.first_result;
    }
    if (ptx::thread_index() == 0) positions().batch = tile.sector.batch.position(tile.batch, p.batch_rank);
  }

  // The last threads do it, since the first have the most lines.
  DEVICE static void locate_terms(const Params& p, const Span& span, i64 first, u32 done, u32 depth) {
#pragma unroll 1
    for (u32 k = THREADS - 1 - ptx::thread_index(); k < LOCATED; k += THREADS) {
      auto place = p.terms[A].find(span, first + lesser(done + k, depth - 1));
      At at = p.terms[A].position(span, place);
      positions().terms[A][(done + k) % (2 * LOCATED)] = at;
      at.block = p.terms[B].pieces[span.first + place.piece].block;
      positions().terms[B][(done + k) % (2 * LOCATED)] = at;
    }
  }

  // Calls visit(held, first, step, block, address) for each element of a HELD x WALKED part of a tensor, where `held`
  // and `first + step` are its places on the two sides. A thread holds one place on `side`, and walks along the other.
  template <int HELD, int WALKED, bool UNROLLS, class Visit>
  DEVICE static void walk(const Params& p, Role role, Side side, const At* held, u32 held_count, const At* walked,
                          u32 walked_count, Visit visit) {
    constexpr int LANES = lesser(HELD, THREADS), STEP = lesser(THREADS / LANES, WALKED);
    u32 first = ptx::thread_index() / LANES;
    if (first >= walked_count) return;
    walked += first, walked_count -= first;
#pragma unroll 1
    for (u32 place = ptx::thread_index() % LANES; place < held_count; place += LANES) {
      At own = held[place];
      const Block<RANK>* block;
      T* start;
      i32 stride[RANK];
      auto enter = [&](u32 piece) {
        block = p.blocks[role] + (own.block + piece);
        start = p.template start_of<T>(role, *block) + own.offset(block->stride[side]);
        if (p.batch_rank) start += positions().batch.offset(block->stride[BATCH]);
        for (int mode = 0; mode < RANK; ++mode) stride[mode] = block->stride[!side][mode];
      };
      u32 piece = walked[0].block;
      enter(piece);
      if (piece == walked[WALKED - STEP].block) {
        constexpr int AT_ONCE = lesser(WALKED / STEP, 4);  // no read of a position moves past a visit
#pragma unroll(UNROLLS ? WALKED : 1)
        for (u32 step = 0; step < WALKED; step += AT_ONCE * STEP) {
          if (step && step >= walked_count) break;
          i32 offsets[AT_ONCE];
          for (int i = 0; i < AT_ONCE; ++i) offsets[i] = At(walked[step + i * STEP]).offset(stride);
          for (int i = 0; i < AT_ONCE; ++i)
            visit(place, first, step + i * STEP, *block, start + offsets[i], step + i * STEP < walked_count);
        }
      } else {
        At next = walked[0];
#pragma unroll 1
        for (u32 step = 0; step < walked_count; step += STEP) {
          At at = next;
          next = walked[step + STEP];  // past the end it is some other part of `Positions` or of a stage
          if (at.block != piece) enter(piece = at.block);
          visit(place, first, step, *block, start + at.offset(stride), true);
        }
      }
      if constexpr (HELD <= THREADS) break;
    }
  }

  // Calls visit(shared, block, global, is_term) for this thread's elements of an operand's stage, up to a whole eight.
  template <Role ROLE, bool UNROLLS, class Visit>
  DEVICE static void walk_stage(const Params& p, const Tile& tile, u32 to, u32 done, u32 depth, Visit visit) {
    constexpr int LINES = ROLE == A ? ROWS : COLUMNS, FIRST_LINE = ROLE == A ? 0 : ROWS;
    const At *lines = positions().lines + FIRST_LINE, *terms = positions().terms[ROLE] + done % (2 * LOCATED);
    u32 count = ROLE == A ? tile.rows : tile.columns, left = lesser<u32>(depth - done, DEPTH), padded = left + 7 & ~7;
    to += 128 * FIRST_LINE;
    if (p.fastest[ROLE] == FIRST)
      walk<LINES, DEPTH, UNROLLS>(p, ROLE, FIRST, lines, count, terms, padded,
                                  [&](u32 line, u32 k, u32 step, auto& block, T* from, bool) {
        visit(Lines::at(to, line, k, 0, step), block, from, k + step < left);
      });
    else
      walk<DEPTH, LINES, UNROLLS>(p, ROLE, SECOND, terms, padded, lines, count,
                                  [&](u32 k, u32 line, u32 step, auto& block, T* from, bool is_inside) {
        visit(Lines::at(to, line, k, step, 0), block, from, is_inside && k < left);
      });
  }

  DEVICE static void multiply(Accumulators& acc, const Params& p, const Tile& tile, const Own& own) {
    const Span& span = tile.sector.k;
    i64 first = tile.split * tile.sector.split_depth;
    i32 depth = lesser(tile.sector.split_depth, span.size - first);
    if (!depth) return;
    auto copy = [](T* to, auto&, T* from, bool is_term) { ptx::copy_async<sizeof(T)>(to, from, is_term); };
    auto scale = [](T* at, auto& block, T*, bool is_term) {
      if (is_term) *at = block.scaled(*at);
    };
    bool conjugate_a = p.operands.is_conjugated(A), conjugate_b = p.operands.is_conjugated(B);
    locate_terms(p, span, first, 0, depth);
    u32 filling = 0;
#pragma unroll 1
    for (i32 done = -(STAGES - 1) * DEPTH; done < depth; done += DEPTH) {
      u32 full = filling == STAGES - 1 ? 0 : filling + 1;
      i32 next = done + (STAGES - 1) * DEPTH;
      ptx::wait_for_copies<STAGES - 2>();
      if (p.has_factors && done >= 0) {  // each thread scales what it has copied
        if (p.has_factors >> A & 1) walk_stage<A, false>(p, tile, stage(full), done, depth, scale);
        if (p.has_factors >> B & 1) walk_stage<B, false>(p, tile, stage(full), done, depth, scale);
      }
      ptx::sync_block();
      if (next < depth) {
        walk_stage<A, true>(p, tile, stage(filling), next, depth, copy);
        walk_stage<B, true>(p, tile, stage(filling), next, depth, copy);
        if ((next + DEPTH) % LOCATED == 0 && next + DEPTH < depth) locate_terms(p, span, first, next + DEPTH, depth);
      }
      ptx::commit_copies();
      if (done >= 0) {
#pragma unroll
        for (int k = 0; k < DEPTH; k += 8)
          if (!k || done + k < depth)
            Product::add(acc, own, stage(full), stage(full) + 128 * ROWS, k, conjugate_a, conjugate_b);
      }
      filling = full;
    }
  }

  // Calls visit(accumulator, partial sum in the workspace).
  template <class Visit>
  DEVICE static void with_partials(Accumulators& acc, const Params& p, const Tile& tile, const Own& own, u32 split,
                                   Visit visit) {
    Sum* at = reinterpret_cast<Sum*>(p.operands.partials + tile.sector.first_partial) + ptx::thread_index();
    at += (i64(tile.number) * tile.sector.splits + split) * (ROWS * COLUMNS);
    own.for_each([&](int i, int j) {
      for (int v = 0; v < 4; ++v) visit(acc[i][j][v], at[((i * Own::ACROSS + j) * 4 + v) * THREADS]);
    });
  }

  // Calls visit(result in shared memory, block, global) for this thread's elements of C or D.
  template <class Visit> DEVICE static void walk_results(const Params& p, Role role, const Tile& tile, Visit visit) {
    T* results = staged_results();
    const At *rows = positions().lines, *columns = rows + ROWS;
    if (p.fastest[D] == FIRST)
      walk<ROWS, COLUMNS, false>(p, role, FIRST, rows, tile.rows, columns, tile.columns,
                                 [&](u32 row, u32 column, u32 step, auto& block, T* at, bool is_inside) {
        if (is_inside) visit(results[row * PITCH + column + step], block, at);
      });
    else
      walk<COLUMNS, ROWS, false>(p, role, SECOND, columns, tile.columns, rows, tile.rows,
                                 [&](u32 column, u32 row, u32 step, auto& block, T* at, bool is_inside) {
        if (is_inside) visit(results[(row + step) * PITCH + column], block, at);
      });
  }

  DEVICE static void store(Accumulators& acc, const Params& p, const Tile& tile, const Own& own) {
    u32 lane = ptx::thread_index() % WARP;
    T* results = staged_results() + (own.row + lane / 4) * PITCH + own.column + lane % 4 * 2;
    T alpha = p.template alpha<T>();
    ptx::sync_block();
    own.for_each([&](int i, int j) {
      for (int v = 0; v < 4; ++v)
        results[(i * Own::ROW_STEP + v / 2 * 8) * PITCH + j * Own::COLUMN_STEP + v % 2] =
            convert<T>(scale(convert<Sum>(alpha), acc[i][j][v]));
    });
    for (u32 line = ptx::thread_index(); line < ROWS + COLUMNS; line += THREADS)
      positions().lines[line].block = positions().results[line];
    ptx::sync_block();
    if (p.blocks[C]) walk_results(p, C, tile, [&](T& sum, auto& block, T* at) { sum = p.plus_addend(sum, block, at); });
    walk_results(p, D, tile, [](T& sum, auto&, T* at) { *at = sum; });
  }

  DEVICE static void run(const Params& p) {
    Tile tile = own_tile(p);
    Own own(ptx::warp_index(), tile.rows, tile.columns);
    locate_lines(p, tile);
    p.operands.wait_for_turn();
    Accumulators acc = {};
    if (p.adds_partials) {
#pragma unroll 1
      for (u32 split = 0; split < tile.sector.splits; ++split)
        with_partials(acc, p, tile, own, split, [](Sum& sum, Sum& partial) { sum = plus(sum, partial); });
    } else {
      multiply(acc, p, tile, own);
      if (tile.sector.splits > 1)
        return with_partials(acc, p, tile, own, tile.split, [](Sum& sum, Sum& partial) { partial = sum; });
    }
    store(acc, p, tile, own);
  }
};

}  // namespace einfold
