// The kernel that copies an operand (A) to a layout that loads well (D).
//
// A block reads a tile along X, where the source is contiguous, and writes it along X or Y, where the copy is.
#pragma once
#include "index.cuh"

namespace einfold {

struct PackParams {
  Operands operands;
  Group x, y;
  Divisor x_tiles;
  u32 reads_words, writes_words, writes_along_y;  // a word is 16 bytes; otherwise elements move one by one
  IndexSpace<2, 48> space;
};

template <int BYTES, int X, int Y> struct Pack {
  using Params = PackParams;
  using Element = Raw<BYTES>;
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 4, WORD = 16 / BYTES;

  struct Shared {
    Word<Element, WORD> tile[Y][X / WORD];
    i64 from[X + Y], to[X + Y];

    // Swizzled so that both a row of words and a column of elements spread over the banks.
    DEVICE Element& at(u32 x, u32 y) { return tile[y][x / WORD ^ y / WORD % 8].at[x % WORD]; }
  };

  template <int WIDTH> DEVICE static void read(const Params& p, Shared& shared) {
    constexpr int PER_LINE = X / WIDTH, LINES_AT_ONCE = THREADS / PER_LINE, BATCH = lesser(Y / LINES_AT_ONCE, 16);
    u32 x = ptx::thread_index() % PER_LINE * WIDTH;
#pragma unroll 1
    for (u32 y = ptx::thread_index() / PER_LINE; y < Y; y += BATCH * LINES_AT_ONCE) {
      Raw<WIDTH * BYTES> words[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        i64 offset = shared.from[x] + shared.from[X + y + i * LINES_AT_ONCE];
        if (exists(offset)) words[i] = *reinterpret_cast<const Raw<WIDTH * BYTES>*>(p.operands.address[A] + offset);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) reinterpret_cast<Raw<WIDTH * BYTES>&>(shared.at(x, y + i * LINES_AT_ONCE)) = words[i];
    }
  }

  template <int WIDTH, bool ALONG_Y> DEVICE static void write(const Params& p, Shared& shared) {
    constexpr int PER_LINE = X / WIDTH;
#pragma unroll 4
    for (u32 i = ptx::thread_index(); i < X * Y / WIDTH; i += THREADS) {
      u32 place = i % PER_LINE * WIDTH, line = i / PER_LINE;
      u32 x = ALONG_Y ? line % X : place, y = ALONG_Y ? line / X * X + place : line;
      i64 offset = shared.to[x] + shared.to[X + y];
      Raw<WIDTH * BYTES> word;
      if constexpr (ALONG_Y) {
        Word<Element, WIDTH> column;
        for (int v = 0; v < WIDTH; ++v) column.at[v] = shared.at(x, y + v);
        word = bit_cast<Raw<WIDTH * BYTES>>(column);
      } else {
        word = reinterpret_cast<Raw<WIDTH * BYTES>&>(shared.at(x, y));
      }
      ptx::store_global(p.operands.address[D] + offset, word, exists(offset));
    }
  }

  DEVICE static void run(const Params& p) {
    Shared& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
    u32 thread = ptx::thread_index(), y_tile = ptx::block_index(), x_tile = p.x_tiles.take_from(y_tile);
    if (thread < X + Y) {
      Group group = thread < X ? p.x : p.y;
      u32 tile = thread < X ? x_tile : y_tile, position = thread < X ? thread : thread - X;
      shared.from[thread] = p.space.offset<A>(group, tile, position);
      shared.to[thread] = p.space.offset<D>(group, tile, position);
    }
    ptx::sync_block();
    ptx::follow_previous_kernel();
    p.reads_words ? read<WORD>(p, shared) : read<1>(p, shared);
    ptx::sync_block();
    if (p.writes_along_y) p.writes_words ? write<WORD, true>(p, shared) : write<1, true>(p, shared);
    else p.writes_words ? write<WORD, false>(p, shared) : write<1, false>(p, shared);
  }
};

}  // namespace einfold
