// A tile of a sector: where its rows, columns and terms are in their blocks, and a walk over a tensor's part of it.
#pragma once
#include "sectors.cuh"

namespace einfold {

template <int RANK> struct TileShape {
  const Sector<RANK>* sector;
  i64 first_result;  // in the sector, if that were a batch of matrices in C order
  u32 split, rows, columns;
  i32 depth;
};

// Terms are located so many at a time, and two such lots are kept. What is located can be read after the next barrier.
template <class T_, int ROWS_, int COLUMNS_, int LOCATED_, int RANK_> struct SparseTile : TileShape<RANK_> {
  using T = T_;
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, LOCATED = LOCATED_, RANK = RANK_;
  static constexpr int BAND = 16;  // columns of tiles that run together, to share their loads in L2
  using At = Position<RANK>;
  using TileShape<RANK>::sector, TileShape<RANK>::split, TileShape<RANK>::depth;
  const SparseParams<RANK>& p;

  // At the start of shared memory. Positions past an edge repeat the last one.
  struct Positions {
    At lines[ROWS + COLUMNS], terms[2][2 * LOCATED], batch;
    u32 results[ROWS + COLUMNS];  // each line's part of the number of D's block
    TileShape<RANK> shape;
  };
  DEVICE static Positions& positions() { return *reinterpret_cast<Positions*>(ptx::shared_memory()); }

  // Finds the thread block's tile, and locates its rows and columns.
  DEVICE static SparseTile found(const SparseParams<RANK>& p, u32 threads) {
    u32 unit = ptx::block_index();
    const Sector<RANK>& sector = p.sector_of(unit);
    u32 down = sector.tiles[FIRST], across = sector.tiles[SECOND], count = down * across * u32(sector.batch_size);
    u32 split = unit / count, number = unit - split * count;
    u32 batch = p.batch_rank ? number / (down * across) : 0, in_matrix = number - batch * down * across;
    u32 band = across > BAND ? in_matrix / down / BAND * BAND : 0;
    u32 width = lesser<u32>(BAND, across - band), in_band = in_matrix - band * down;
    i64 row = i64(in_band / width) * sector.tile[FIRST], column = i64(band + in_band % width) * sector.tile[SECOND];
    u32 rows = lesser<i64>(sector.tile[FIRST], sector.m.size - row);
    u32 columns = lesser<i64>(sector.tile[SECOND], sector.n.size - column);
    i32 depth = p.adds_partials ? 0 : lesser(sector.split_depth, sector.k.size - split * sector.split_depth);
    TileShape<RANK> shape{&sector, (batch * sector.m.size + row) * sector.n.size + column, split, rows, columns, depth};
#pragma unroll 1
    for (u32 line = ptx::thread_index(); line < ROWS + COLUMNS; line += threads) {
      bool is_row = line < ROWS;
      const Pieces<RANK>& pieces = is_row ? p.rows : p.columns;
      const Span& span = is_row ? sector.m : sector.n;
      auto place = pieces.find(span, is_row ? row + lesser(line, rows - 1) : column + lesser(line - ROWS, columns - 1));
      positions().lines[line] = pieces.position(span, place);
      positions().results[line] = place.piece * sector.result_step[!is_row] + is_row * sector.first_result;
    }
    if (ptx::thread_index() == threads - 1) {
      positions().shape = shape;
      if (p.batch_rank) positions().batch = sector.batch.position(batch, p.batch_rank);
    }
    return {shape, p};
  }

  // The same tile, which has taken no registers meanwhile. Spills would be slow: they queue behind the copies.
  DEVICE static SparseTile again(const SparseParams<RANK>& p) { return {positions().shape, p}; }

  // A thread's last term, and how many more its piece has. Each step of a search would wait behind the copies.
  struct LastTerm {
    typename Pieces<RANK>::Place place;
    u32 following = 0;
  };

  // The last threads do it, since the first have the most lines.
  template <int THREADS> DEVICE void locate_terms(i32 done, LastTerm& last) const {
    static_assert(LOCATED <= THREADS);
    u32 k = done + THREADS - 1 - ptx::thread_index() % THREADS;
    if (done >= depth || k >= done + LOCATED) return;
    Span span = sector->k;
    if (k < depth && last.following >= LOCATED) {
      last.place.flat += LOCATED, last.following -= LOCATED;
    } else {
      last.place = p.terms[A].find(span, split * sector->split_depth + lesser<u32>(k, depth - 1));
      last.following = p.terms[A].size(span.first + last.place.piece) - 1 - last.place.flat;
    }
    u32 in_b = p.terms[B].pieces[span.first + last.place.piece].block;
    At at = p.terms[A].position(span, last.place);
    *terms(A, k) = at, at.block = in_b, *terms(B, k) = at;
  }

  template <int THREADS> DEVICE void locate_terms(i32 done) const {
    LastTerm none;
    locate_terms<THREADS>(done, none);
  }

  // From now on the lines lead to the blocks of C and D.
  template <int THREADS> DEVICE void locate_results() const {
    for (u32 line = ptx::thread_index(); line < ROWS + COLUMNS; line += THREADS)
      positions().lines[line].block = positions().results[line];
  }

  DEVICE static const At* lines(Side side) { return positions().lines + (side == FIRST ? 0 : ROWS); }
  DEVICE static At* terms(Role role, u32 k) { return positions().terms[role] + k % (2 * LOCATED); }

  DEVICE T* line_start(Role role, const Block<RANK>& block, Side side, const At& at) const {
    T* start = p.template start_of<T>(role, block) + at.offset(block.stride[side]);
    return p.batch_rank ? start + positions().batch.offset(block.stride[BATCH]) : start;
  }

  // So many positions along one side of a tensor, of at most MOST.
  template <int MOST> struct Range {
    const At* at;
    u32 count;
  };

  // For this thread's share of the elements, each at place i on the first side and j on the second, calls
  // visit(i, j, fetch(i, j), block, address). Up to AT_ONCE fetches come before their visits.
  // Neighbouring threads hold neighbouring places on the tensor's fastest side, and walk along the other.
  template <int THREADS, int AT_ONCE, int FIRSTS, int SECONDS, class Fetch, class Visit>
  DEVICE void walk(Role role, Range<FIRSTS> first, Range<SECONDS> second, Fetch fetch, Visit visit) const {
    if (p.fastest[role] == FIRST) return walk_holding<THREADS, AT_ONCE>(role, FIRST, first, second, fetch, visit);
    walk_holding<THREADS, AT_ONCE>(role, SECOND, second, first, [&](u32 j, u32 i) { return fetch(i, j); },
                                   [&](u32 j, u32 i, auto own, auto& block, T* at) { visit(i, j, own, block, at); });
  }

  template <int THREADS, int AT_ONCE, int HELD, int WALKED, class Fetch, class Visit>
  DEVICE void walk_holding(Role role, Side side, Range<HELD> held, Range<WALKED> walked, Fetch fetch,
                           Visit visit) const {
    static_assert(HELD <= THREADS && HELD * WALKED >= THREADS);
    constexpr int STEP = THREADS / HELD;
    u32 place = ptx::thread_index() % HELD, first = ptx::thread_index() % THREADS / HELD;
    if (place >= held.count || first >= walked.count) return;
    At own = held.at[place], at = walked.at[first];
    u32 piece = at.block, last = first + (walked.count - 1 - first) / STEP * STEP;
    const Block<RANK>* block;
    T* start;
    i32 stride[RANK];
    auto enter = [&] {
      block = p.blocks[role] + (own.block + piece), start = line_start(role, *block, side, own);
      for (int mode = 0; mode < RANK; ++mode) stride[mode] = block->stride[!side][mode];
    };
    enter();
    if (at.is_before(walked.at[last], last - first)) {
      start += at.offset(stride);
      i64 step = i64(STEP) * stride[0];
#pragma unroll 1
      for (u32 i = first; i <= last; i += AT_ONCE * STEP) {
        decltype(fetch(0, 0)) fetched[AT_ONCE];
#pragma unroll
        for (int n = 0; n < AT_ONCE; ++n) fetched[n] = fetch(place, lesser(i + n * STEP, last));
#pragma unroll
        for (int n = 0; n < AT_ONCE; ++n, start += step)
          if (!n || i + n * STEP <= last) visit(place, i + n * STEP, fetched[n], *block, start);
      }
    } else {
#pragma unroll 1
      for (u32 i = first; i <= last; i += STEP) {
        At next = walked.at[lesser(i + STEP, last)];
        auto fetched = fetch(place, i);
        if (at.block != piece) piece = at.block, enter();
        visit(place, i, fetched, *block, start + at.offset(stride));
        at = next;
      }
    }
  }
};

}  // namespace einfold
