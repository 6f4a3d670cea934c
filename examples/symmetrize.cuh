// A kernel made of the device header's helpers. symmetrize.py runs it.
// D = alpha * (A + A^T) for a square float32 matrix, reading each element once. D may be A.
#include "operands.cuh"

namespace einfold {

// The two blocks of a cluster hold a tile and its mirror image, and each reads the other's shared memory.
struct Symmetrize {
  struct Params {
    Operands operands;
    u64 size;
  };
  static constexpr int THREADS = 2 * WARPGROUP, BLOCKS_PER_SM = 4, TILE = 32;
  enum Warpgroup { LOADERS, ADDERS };

  struct Shared {
    float tile[TILE * TILE];
    u64 loaded;

    // Without the swizzle, a column would lie in one bank.
    DEVICE float* at(u32 row, u32 column) { return tile + swizzle<5, 0, 5>(row * TILE + column); }
  };

  DEVICE static void run(const Params& p) {
    u32 tiles = ceil_div(p.size, TILE), i = ptx::cluster_index() / tiles, j = ptx::cluster_index() % tiles;
    if (i > j || !p.operands.wait_for_turn()) return;
    u32 rank = ptx::cluster_rank(), warpgroup = ptx::warpgroup_index();
    u64 top = (rank ? j : i) * TILE, left = (rank ? i : j) * TILE;
    auto for_each_element = [&](auto visit) {
      u32 column = ptx::thread_index() % TILE;
      for (u32 row = ptx::thread_index() % WARPGROUP / TILE; row < TILE; row += WARPGROUP / TILE)
        visit(row, column, (top + row) * p.size + left + column, top + row < p.size && left + column < p.size);
    };

    Shared* mine = reinterpret_cast<Shared*>(ptx::shared_memory());
    if (ptx::warp_index() == 0 && ptx::elect_one()) ptx::barrier_init(&mine->loaded, WARPGROUP);
    ptx::sync_block();

    if (warpgroup == LOADERS) {
      const float* a = reinterpret_cast<const float*>(p.operands.address[A]);
      for_each_element([&](u32 row, u32 column, u64 offset, bool exists) {
        ptx::copy_async<sizeof(float)>(mine->at(row, column), a + (exists ? offset : 0), exists);
      });
      ptx::arrive_after_copies(&mine->loaded);
    }
    ptx::wait(&mine->loaded, 0);
    ptx::publish_to_cluster();

    if (warpgroup == ADDERS) {
      float *d = reinterpret_cast<float*>(p.operands.address[D]), alpha;
      memcpy(&alpha, p.operands.alpha, sizeof alpha);
      Shared* mirror = ptx::in_block(mine, 1 - rank);
      for_each_element([&](u32 row, u32 column, u64 offset, bool exists) {
        if (exists && (i < j || rank == 0)) d[offset] = alpha * (*mine->at(row, column) + *mirror->at(column, row));
      });
    }
    ptx::publish_to_cluster();  // a block's shared memory goes when it exits
  }
};

}  // namespace einfold
