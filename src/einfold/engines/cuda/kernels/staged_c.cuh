// The storers' part in `Inputs::staged_c`. Once they have drained a chunk they fill it with the C of its next use.
//
// C thus runs a ring's length ahead of D, across the ends of tiles, and arrives while the consumers multiply.
#pragma once
#include "epilogue.cuh"

namespace einfold {

template <class Epilogue, class Storer, int CHUNK, bool MAY_PASS, int THREADS> struct Refiller {
  using Params = typename Epilogue::Params;
  static constexpr int ROWS = Epilogue::ROWS, COLUMNS = Epilogue::COLUMNS;
  static constexpr int SIZE = sizeof(typename Epilogue::ElementC);
  static_assert(SIZE == sizeof(typename Epilogue::Staged), "D takes the place of C");

  const Params& p;
  Storer storer;
  i64 origin[ROLES];  // D's is that of the tile that is being drained
  u32 filling = 0;    // the ring's next buffer to get C

  DEVICE Refiller(const Params& p, const Tensors& tensors) : p(p), storer(p, tensors) {}

  DEVICE static void sync() { ptx::sync_team<2, THREADS>(); }

  // Drains what is left of the tile before, and all of this one but what the ring can hold.
  template <class Work> DEVICE void store(const Work& work) {
    bool is_first = storer.tabled_m == ~0u;
    u32 lead = Epilogue::columns_in(storer.chunks);
    sync();
    origin[C] = storer.template locate<C>(work);
    sync();
#pragma unroll 1
    for (u32 column = 0;; column += CHUNK) {
      if (column == lead) turn_to(work);
      if (column == COLUMNS) break;
      if (!is_first || column >= lead) {
        storer.chunks.wait_until_full();
        if (column == lead && is_blank()) break;  // another block has the tile. Its blanks are still in the ring.
        drain_next(column + (column < lead ? COLUMNS : 0) - lead);
      }
      sync();
      fill(column);
    }
  }

  DEVICE void flush() {
    if (storer.tabled_m == ~0u) return;
#pragma unroll 1
    for (u32 column = COLUMNS - Epilogue::columns_in(storer.chunks); column < COLUMNS; column += CHUNK) {
      storer.chunks.wait_until_full();
      drain_next(column);
    }
  }

  template <class Work> DEVICE void turn_to(const Work& work) {
    storer.template prefetch<C>(origin[C], Epilogue::columns_in(storer.chunks), COLUMNS);
    storer.publish_broadcasts(work);
    origin[D] = storer.template locate<D>(work);
    storer.tabled_m = work.m, storer.tabled_n = work.n;
    sync();
  }

  DEVICE bool is_blank() const { return MAY_PASS && ptx::uniform(Epilogue::is_blank(p, storer.chunks)); }

  DEVICE void drain_next(u32 first_column) {
    if (!is_blank()) storer.drain(origin, first_column);
    storer.chunks.advance();
  }

  // What lies past an edge becomes zero. cp.async moves no less than 4 bytes, and other vectors go through registers.
  template <int WIDTH = lesser(Epilogue::WIDEST, 8)> DEVICE void fill(u32 first_column) {
    if constexpr (WIDTH > 1)
      if (p.c.vector_width < WIDTH) return fill<WIDTH / 2>(first_column);
    constexpr int BYTES = WIDTH * SIZE, BATCH = BYTES < 4 ? 8 : 4;
    const i64 *rows = storer.template table<C>(), *columns = rows + ROWS + first_column;
    auto layout = Epilogue::layout_of(p);
    const i64 *along = layout.lines_are_rows ? columns : rows, *across = layout.lines_are_rows ? rows : columns;
    u32 next_line = p.c.lines_at_once.value;
    ThreadMap::Start start = p.c.start(storer.thread, layout.line);
    Ring chunk = storer.chunks;
    chunk.index = filling;

#pragma unroll 1
    for (u32 place = start.vector * WIDTH; place < layout.line; place += p.c.vectors_at_once() * WIDTH) {
      i64 in_line = along[place];
      const char* c = storer.tensors.operands.address[C] + origin[C];
      char* staged = chunk.data() + Epilogue::byte_in_line(p, place);
#pragma unroll 1
      for (u32 first = start.line; first < layout.lines; first += BATCH * next_line) {
        i64 at[BATCH];
        Raw<BYTES> vectors[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          at[i] = in_line + across[lesser<u32>(first + i * next_line, layout.lines - 1)];
          if constexpr (BYTES < 4) vectors[i] = exists(at[i]) ? *reinterpret_cast<const Raw<BYTES>*>(c + at[i]) : 0;
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          if (u32 line = first + i * next_line; line < layout.lines) {
            if constexpr (BYTES < 4) *reinterpret_cast<Raw<BYTES>*>(staged + line * layout.pitch) = vectors[i];
            else ptx::copy_async<BYTES>(staged + line * layout.pitch, c + at[i], exists(at[i]));
          }
      }
    }
    if constexpr (BYTES < 4) ptx::arrive(chunk.empty());
    else ptx::arrive_after_copies(chunk.empty());
    chunk.advance();
    filling = chunk.index;
  }
};

}  // namespace einfold
