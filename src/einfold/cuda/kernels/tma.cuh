// The producer for operands whose strides suit the tensor memory accelerator. One warp drives it.
#pragma once
#include "ring.cuh"
#include "scheduler.cuh"

namespace einfold {

// Every `period` tiles, the box moves by `jump` in the map.
struct Move {
  Divisor period;
  i32 jump[5];
};

// A tile is one box of the map, or several: a box is no wider than the swizzle, and a pair of blocks share the boxes.
struct Box { u16 at[5], shared_at; };  // shared_at counts 16 bytes

struct TmaParams {
  TensorMap map;
  u32 role, boxes, tile_bytes, multicast;
  u32 row_moves_end, k_moves_end, l_moves_end;
  Move moves[10];
  Box box[16];
};

// The operand is a run-time value, so that two warps can run one copy of the code.
struct Tma {
  using Params = TmaParams;
  static constexpr int ARRIVALS = 1;
  static constexpr bool GATHERS = false;

  const Params& p;
  u32 lane = ptx::thread_index() % WARP, shared_at, first_located_k = 1u << 31;
  bool drives = ptx::warp_index() == p.role, has_box;
  i32 box_at[5], tile_at[5], k_at[5], at[5];  // each lane has one box, and locates one of the next 32 k-tiles

  DEVICE Tma(const Params& p, const Tensors&, const Scheduler& scheduler) : p(p) {
    if (drives && lane == 0) ptx::prefetch_map(&p.map);
    u32 mine = p.multicast ? 2 * lane + scheduler.rank() : lane;
    has_box = mine < p.boxes;
    const Box& box = p.box[has_box ? mine : 0];
    shared_at = 16 * box.shared_at;
    for (int d = 0; d < 5; ++d) box_at[d] = box.at[d];
  }

  DEVICE u32 operand() const { return p.role; }

  DEVICE void move(i32 (&corner)[5], u32 first_move, u32 end_move, u32 tile) const {
#pragma unroll 1
    for (u32 i = first_move; i < end_move; ++i) {
      u32 count = p.moves[i].period.quotient(tile);
      for (int d = 0; d < 5; ++d) corner[d] += count * p.moves[i].jump[d];
    }
  }

  DEVICE void begin(const Work& work) {
    if (!drives) return;
    for (int d = 0; d < 5; ++d) tile_at[d] = box_at[d];
    move(tile_at, 0, p.row_moves_end, p.role == A ? work.m : work.n);
    move(tile_at, p.k_moves_end, p.l_moves_end, work.l);
  }

  DEVICE void seek(u32 k) {
    if (!drives) return;
    if (k - first_located_k >= WARP) {
      first_located_k = k;
      for (int d = 0; d < 5; ++d) k_at[d] = 0;
      move(k_at, p.row_moves_end, p.k_moves_end, k + lane);
    }
    for (int d = 0; d < 5; ++d) at[d] = tile_at[d] + ptx::from_lane(k_at[d], k - first_located_k);
  }

  DEVICE void arrive(u64* full, u32 bytes_to_come) const {
    ptx::sync_warp();  // or the stage might go round before a slow lane has seen it empty
    if (lane == 0) ptx::arrive_expecting(full, bytes_to_come);
  }

  DEVICE void pass(u64* full) const {
    if (drives) arrive(full, 0);
  }

  DEVICE void load(char* tile, u64* full) const {
    if (!drives) return;
    arrive(full, p.tile_bytes);
    if (!has_box) return;
    if (p.multicast) ptx::copy_box_to_pair(tile + shared_at, &p.map, at, full);
    else ptx::copy_box(tile + shared_at, &p.map, at, full);
  }
};

}  // namespace einfold
