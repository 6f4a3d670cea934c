// The mainloop for f16 and bf16 on Hopper: two warpgroups multiply straight from shared memory.
#pragma once
#include "ring.cuh"
#include "scheduler.cuh"

namespace einfold {

// The layout that wgmma reads, for a gather to write: slabs of lines WIDTH bytes wide, with TMA's swizzle.
template <class Element_, int ROWS_, int DEPTH_, bool K_MAJOR_, int WIDTH> struct SwizzledTile {
  using Element = Element_;
  static constexpr int ROWS = ROWS_, DEPTH = DEPTH_;
  static constexpr bool K_MAJOR = K_MAJOR_;

  DEVICE static u32 at(u32 line, u32 place) {
    constexpr u32 SLAB = (K_MAJOR ? ROWS : DEPTH) * WIDTH;
    u32 byte = place * sizeof(Element), plain = byte / WIDTH * SLAB + line * WIDTH + byte % WIDTH;
    return plain ^ (plain >> 3 & (WIDTH - 16));
  }

  // The move must share no bits with the line and place it starts from. Then all but a few of its bits are a constant.
  DEVICE static char* moved(char* tile, u32 from, u32 lines, u32 places) {
    u32 by = at(lines, places), swizzled = by & (WIDTH - 16);
    return tile + (from ^ swizzled) + (by - swizzled);
  }
};

// How wgmma finds one operand in a stage. Distances count 16 bytes, as a descriptor's address does.
struct Matrix {
  u64 descriptor;  // with the address counted from the start of the stage
  u32 next_64_rows;
  u32 step[8];  // to each 16 of K
};

struct WgmmaParams { Matrix a, b; };

template <class Element, int ROWS_, int COLUMNS_, int DEPTH, bool A_K_MAJOR, bool B_K_MAJOR> struct Wgmma {
  using Params = WgmmaParams;
  using Sum = float;
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_;
  static constexpr int ROW_BLOCKS = ROWS / 128, COLUMN_BLOCKS = COLUMNS / 8, ROW_STEP = 64, COLUMN_STEP = 8;
  using Sums = Sum[ROW_BLOCKS][COLUMN_BLOCKS][4];

  DEVICE static u32 first_row(u32 warp) { return warp / 4 * (ROWS / 2) + warp % 4 * 16; }
  DEVICE static u32 first_column(u32) { return 0; }

  template <bool GATHERED>
  DEVICE static void run(Sums& sums, const Params& p, const Tensors&, const Scheduler& scheduler, const Work& work,
                         Ring& stages, u32 warp) {
    // A block's producer may write into its partner's stage, so both hear that a stage is free.
    u32 lane = ptx::thread_index() % WARP;
    bool releases = lane < scheduler.cluster_size();
    u64 my_rows = p.a.descriptor + warp / 4 * ROW_BLOCKS * p.a.next_64_rows;
#pragma unroll 1
    for (u32 k = work.first_k; k < work.end_k; ++k, stages.advance()) {
      stages.wait_until_full();
      if constexpr (GATHERED) ptx::fence_async_proxy();
      u32 stage = (ptx::shared_address(stages.data()) & 0x3ffff) >> 4;
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < DEPTH / 16; ++step) {
        u64 a = my_rows + (stage + p.a.step[step]), b = p.b.descriptor + (stage + p.b.step[step]);
#pragma unroll
        for (int i = 0; i < ROW_BLOCKS; ++i)
          ptx::wgmma<Element, A_K_MAJOR, B_K_MAJOR>(sums[i], a + i * p.a.next_64_rows, b, step || k != work.first_k);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (releases && k != work.first_k) ptx::arrive_in_block(stages.previous_empty(), lane);
    }
    ptx::wgmma_wait<0>();
    if (releases) ptx::arrive_in_block(stages.previous_empty(), lane);
#pragma unroll
    for (int v = 0; v < ROW_BLOCKS * COLUMN_BLOCKS * 4; ++v)
      ptx::pin(sums[v / 4 / COLUMN_BLOCKS][v / 4 % COLUMN_BLOCKS][v % 4]);
  }
};

}  // namespace einfold
