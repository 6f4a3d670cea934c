// The producer for any strides. A warpgroup adds a row's offset to a k's offset, from two tables in shared memory.
#pragma once
#include "mainloop.cuh"

namespace einfold {

struct GatherParams {
  u32 tables_at, tile_at;
  u32 resident;  // as in TmaParams
};

// Tile is the mainloop's layout in shared memory: ROWS by DEPTH, in lines along K or along the rows.
// WIDTH elements are the widest aligned vector that the strides promise.
template <Role ROLE, class Tile_, class Source, int WIDTH_> struct Gather {
  using Params = GatherParams;
  using Element = typename Tile_::Element;
  static constexpr int ROWS = Tile_::ROWS, DEPTH = Tile_::DEPTH;
  static constexpr bool GATHERS = true, MAY_BE_TMA = false;
  static constexpr int ROWS_PER_THREAD = ceil_div(ROWS, WARPGROUP);

  const Params& p;
  const Tensors& tensors;
  i64* k_table = reinterpret_cast<i64*>(ptx::held(ptx::shared_memory() + p.tables_at));
  i64* row_table = k_table + WARPGROUP;
  const char* base;
  TermWindow<ROLE, DEPTH> tabled_terms;
  u32 tabled_rows = 1u << 31, is_resident = 0;

  DEVICE Gather(const Params& p, const Tensors& tensors, const Cluster&) : p(p), tensors(tensors) {}

  DEVICE static u32 arrivals(const Params&) { return WARPGROUP; }

  DEVICE static void sync() { ptx::sync_team<1, WARPGROUP>(); }

  template <class Work> DEVICE void begin(const Work& work, u32 phase) {
    if constexpr (ROLE == B) is_resident |= p.resident & phase;
    base = tensors.operands.address[ROLE] + work.template origin<ROLE>(tensors);
    if constexpr (Work::RAGGED == Ragged::terms) tabled_terms = {};
    u32 rows = ROLE == A ? work.m : work.n;
    if (rows == tabled_rows) return;
    tabled_rows = rows;
    i64 offsets[ROWS_PER_THREAD];
    work.template locate<ROLE, ROLE == A>(offsets, tensors, ptx::thread_index(), WARPGROUP);
    sync();
    for (int i = 0; i < ROWS_PER_THREAD; ++i)
      if (u32 row = ptx::thread_index() + i * WARPGROUP; row < ROWS) row_table[row] = offsets[i];
    sync();
  }

  template <class Work> DEVICE u32 seek(const Work& work, u32 k) {
    return tabled_terms.seek(work, tensors, k, ptx::thread_index(), [&](i64 offset) {
      sync();
      k_table[ptx::thread_index()] = offset;
      sync();
    });
  }

  DEVICE void load(char* stage, u64* full, u32 k) const {
    if (is_resident) ptx::arrive(full);
    else copy<Tile_, WIDTH_>(stage, full, k, ptx::thread_index());
  }

  // Neighbouring threads take neighbouring vectors of a line.
  template <class Tile, int WIDTH> DEVICE void copy(char* stage, u64* full, u32 k, u32 thread) const {
    char* tile = stage + p.tile_at;
    constexpr int LINE = Tile::K_MAJOR ? DEPTH : ROWS, LINES = ROWS * DEPTH / LINE;
    // cp.async moves no less than 4 bytes and converts nothing. Other vectors go through registers.
    constexpr int BYTES = WIDTH * sizeof(Source), VECTORS = LINE / WIDTH;
    constexpr bool ASYNC = same<Source, Element> && BYTES >= 4;
    constexpr int THREADS_IN_LINE = lesser(VECTORS & -VECTORS, WARP), SEGMENTS = VECTORS / THREADS_IN_LINE;
    constexpr int LINES_AT_ONCE = WARPGROUP / THREADS_IN_LINE, PASSES = ceil_div(LINES, LINES_AT_ONCE);
    constexpr int COPIES = SEGMENTS * PASSES, BATCH = 8;  // offsets are read a batch ahead of their copies
    const i64* of_k = k_table + tabled_terms.first_thread(k);
    const i64 *along = Tile::K_MAJOR ? of_k : row_table, *across = Tile::K_MAJOR ? row_table : of_k;
    u32 first_place = thread % THREADS_IN_LINE * WIDTH, first_line = thread / THREADS_IN_LINE;
    u32 mine = Tile::at(first_line, first_place);
    auto place = [=](int i) { return first_place + i / PASSES * THREADS_IN_LINE * WIDTH; };
    auto line = [=](int i) { return first_line + i % PASSES * LINES_AT_ONCE; };
    auto is_mine = [=](int i) { return i < COPIES && (LINES % LINES_AT_ONCE == 0 || line(i) < LINES); };

#pragma unroll(ASYNC && BYTES >= 8 && COPIES <= 4 * BATCH ? 4 : 1)
    for (int first = 0; first < COPIES; first += BATCH) {
      const char* from[BATCH];
      bool valid[BATCH];
      Raw<BYTES> staged[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (!is_mine(first + i)) continue;
        i64 in_line = along[place(first + i)], of_line = across[line(first + i)];
        from[i] = base + in_line + of_line, valid[i] = exists(in_line) & exists(of_line);
        if constexpr (!ASYNC) staged[i] = valid[i] ? *reinterpret_cast<const Raw<BYTES>*>(from[i]) : Raw<BYTES>{};
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (!is_mine(first + i)) continue;
        char* to = Tile::moved(tile, mine, line(first + i) - first_line, place(first + i) - first_place);
        if constexpr (ASYNC) ptx::copy_async<BYTES>(to, from[i], valid[i]);
        else *reinterpret_cast<Raw<WIDTH * sizeof(Element)>*>(to) = convert_vector<Element, Source, WIDTH>(staged[i]);
      }
    }
    if constexpr (ASYNC) ptx::arrive_after_copies(full);
    else ptx::arrive(full);
  }
};

struct StockGatherParams : GatherParams { u32 is_k_major, width; };  // a width of 0 leaves the operand to TMA

// A gather whose vector width is a run-time value, as is its layout if the tile is an EitherMajor.
template <Role ROLE, class Tile, class Source, bool MAY_BE_TMA_> struct StockGather : Gather<ROLE, Tile, Source, 1> {
  using Base = Gather<ROLE, Tile, Source, 1>;
  using Params = StockGatherParams;
  static constexpr bool MAY_BE_TMA = MAY_BE_TMA_;
  static constexpr int WIDEST = 16 / greater(sizeof(Source), sizeof(typename Tile::Element));

  const Params& p;

  DEVICE StockGather(const Params& p, const Tensors& tensors, const Cluster& cluster)
      : Base(p, tensors, cluster), p(p) {}

  DEVICE static bool is_idle(const Params& p) { return MAY_BE_TMA && !p.width; }
  DEVICE static u32 arrivals(const Params& p) { return is_idle(p) ? 1 : WARPGROUP; }

  template <class Work> DEVICE void begin(const Work& work, u32 phase) {
    if (!is_idle(p)) Base::begin(work, phase);
  }

  DEVICE u32 seek(const Work& work, u32 k) { return is_idle(p) ? ~0u : Base::seek(work, k); }

  DEVICE void load(char* stage, u64* full, u32 k) const {
    if (is_idle(p)) return;
    if (Base::is_resident) ptx::arrive(full);
    else with_layout<Tile>(p.is_k_major, [&](auto layout) { copy_widest<decltype(layout)>(stage, full, k); });
  }

  template <class Layout, int WIDTH = WIDEST> DEVICE void copy_widest(char* stage, u64* full, u32 k) const {
    constexpr bool FITS = (Layout::K_MAJOR ? Tile::DEPTH : Tile::ROWS) % WIDTH == 0;
    if constexpr (WIDTH > 1)
      if (!FITS || p.width < WIDTH) return copy_widest<Layout, WIDTH / 2>(stage, full, k);
    // There are no registers for every width's starts. The slow ways can afford to work theirs out for each stage.
    constexpr bool IS_QUICK = same<Source, typename Tile::Element> && WIDTH * sizeof(Source) >= 8;
    if constexpr (FITS)
      Base::template copy<Layout, WIDTH>(stage, full, k, IS_QUICK ? ptx::thread_index() : ptx::thread_index_again());
  }
};

}  // namespace einfold
