// The producer for 16-bit operands whose lines start anywhere, as those of a matrix with an odd extent do.
//
// cp.async and TMA cannot shift what they copy. So a thread loads the words that make up a vector, shifts them in its
// registers, and stores the vector whole. It has a whole stage in flight, which takes most of 176 registers.
#pragma once
#include "gather.cuh"

namespace einfold {

// Eight contiguous 16-bit elements: four words, or three with half a word at each end. It reads nothing beyond them.
struct UnalignedVector {
  u32 first = 0, words[4] = {}, selector;

  DEVICE void load(const char* from, bool valid) {
    u32 misalignment = u64(from) & 2;
    auto elements = reinterpret_cast<const u16*>(from);
    auto whole = reinterpret_cast<const u32*>(from + misalignment);
    for (int i = 0; i < 3; ++i)
      if (valid) words[i] = whole[i];
    if (valid & !misalignment) words[3] = whole[3];
    if (valid & bool(misalignment)) first = elements[0], words[3] = elements[7];
    selector = misalignment ? 0x5432 : 0x7654;
  }

  DEVICE Raw<16> aligned() const {
    Raw<16> vector;
    for (int i = 0; i < 4; ++i) vector.at[i] = ptx::pick_bytes(i ? words[i - 1] : first << 16, words[i], selector);
    return vector;
  }
};

template <Role ROLE, class Tile> struct UnalignedGather : Gather<ROLE, Tile, typename Tile::Element, 1> {
  using Base = Gather<ROLE, Tile, typename Tile::Element, 1>;
  using Base::Base;
  static constexpr int WIDTH = 8, LINE = Tile::K_MAJOR ? Tile::DEPTH : Tile::ROWS;
  static constexpr int LINES = Tile::ROWS * Tile::DEPTH / LINE, THREADS_IN_LINE = LINE / WIDTH;
  static constexpr int LINES_AT_ONCE = WARPGROUP / THREADS_IN_LINE, PASSES = LINES / LINES_AT_ONCE;
  static_assert(sizeof(typename Tile::Element) == 2 && WARP % THREADS_IN_LINE == 0 && PASSES == 16 && Tile::DEPTH == 64);

  // The table always starts at k, so that it holds the next k-tile too.
  DEVICE u32 seek(const Work& work, u32 k) {
    Base::tabled_terms = {};
    Base::seek(work, k);
    return k + 1;
  }

  DEVICE const i64* along_lines(const i64* of_k) const { return Tile::K_MAJOR ? of_k : Base::row_table; }
  DEVICE const i64* across_lines(const i64* of_k) const { return Tile::K_MAJOR ? Base::row_table : of_k; }

  // Neighbouring threads take neighbouring vectors of a line. A vector is *broken* if a run ends within it.
  DEVICE void load(char* stage, u64* full, u32) const {
    char* tile = stage + Base::p.tile_at;
    const i64 *along = along_lines(Base::k_table), *across = across_lines(Base::k_table);
    u32 place = ptx::thread_index() % THREADS_IN_LINE * WIDTH, line = ptx::thread_index() / THREADS_IN_LINE;
    bool is_contiguous = true, is_missing = true;
    for (int i = 0; i < WIDTH; ++i) {
      is_contiguous &= along[place + i] == along[place] + 2 * i;
      is_missing &= !exists(along[place + i]);
    }
    bool is_broken = !is_contiguous && !is_missing;
    u32 broken = ptx::ballot(is_broken) & ~0u >> (WARP - THREADS_IN_LINE);

    // The sum is still recognisable as NOWHERE, since an address is far smaller.
    const char* start = Base::base + (is_broken ? NOWHERE : along[place]);
    UnalignedVector vectors[PASSES];
#pragma unroll
    for (int i = 0; i < PASSES; ++i) {
      const char* from = start + (across + line)[i * LINES_AT_ONCE];
      vectors[i].load(from, exists(i64(from)));
    }
    prefetch(Base::k_table + Tile::DEPTH);
    ptx::keep_order();
    if (u32 mine = Tile::at(line, place); !is_broken)
#pragma unroll
      for (int i = 0; i < PASSES; ++i)
        *reinterpret_cast<Raw<16>*>(Tile::moved(tile, mine, i * LINES_AT_ONCE, 0)) = vectors[i].aligned();
#pragma unroll 1
    for (; broken; broken &= broken - 1) copy_elements(tile, ptx::lowest_bit(broken) * WIDTH, along, across);
    ptx::arrive(full);
  }

  // The next stage's loads cannot start until this one's registers are free, so they had better find it in L2.
  DEVICE void prefetch(const i64* of_k) const {
    constexpr int STEP = 32, IN_LINE = LINE / STEP;  // L2 fetches 64 bytes at a time
#pragma unroll
    for (u32 first = 0; first < LINES * IN_LINE; first += WARPGROUP) {
      u32 i = first + ptx::thread_index();
      i64 offset = along_lines(of_k)[i % IN_LINE * STEP + STEP - 1] + across_lines(of_k)[i / IN_LINE];
      if (exists(offset)) ptx::prefetch(Base::base + offset);
    }
  }

  // All threads share the vector at this place of every line.
  DEVICE void copy_elements(char* tile, u32 vector_place, const i64* along, const i64* across) const {
    constexpr int STEP = WARPGROUP / WIDTH;
    u32 place = vector_place + ptx::thread_index() % WIDTH, line = ptx::thread_index() / WIDTH;
    u16 elements[LINES / STEP];
#pragma unroll
    for (int i = 0; i < LINES / STEP; ++i) {
      i64 offset = along[place] + across[line + i * STEP];
      elements[i] = exists(offset) ? *reinterpret_cast<const u16*>(Base::base + offset) : 0;
    }
    u32 mine = Tile::at(line, place);
#pragma unroll
    for (int i = 0; i < LINES / STEP; ++i) *reinterpret_cast<u16*>(Tile::moved(tile, mine, i * STEP, 0)) = elements[i];
  }
};

template <class Producer> constexpr bool is_unaligned = false;
template <Role ROLE, class Tile> constexpr bool is_unaligned<UnalignedGather<ROLE, Tile>> = true;

}  // namespace einfold
