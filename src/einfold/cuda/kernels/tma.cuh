// The producer for operands whose strides suit the tensor memory accelerator. One warp drives it.
#pragma once
#include "scheduler.cuh"

namespace einfold {

// One digit of a tile's number, and how far it moves the box along one dimension of the map.
struct Digit {
  Divisor count;
  u32 dimension;
  i32 step;
};

// A tile is one box of the map, or several: a box is no wider than the swizzle, and a pair of blocks share the boxes.
struct Box { u16 at[5], shared_at; };  // shared_at counts 16 bytes

struct TmaParams {
  TensorMap map;
  u32 boxes, tile_bytes, multicast;
  u32 row_digits_end, k_digits_end, l_digits_end;
  Digit digits[10];
  Box box[16];
};

template <Role ROLE> struct Tma {
  using Params = TmaParams;
  static constexpr int ARRIVALS = 1;
  static constexpr bool GATHERS = false;

  const Params& p;
  bool drives, has_box;
  u32 shared_at;
  i32 box_at[5], tile_at[5], at[5];

  DEVICE Tma(const Params& p, const Tensors&, const Scheduler& scheduler) : p(p) {
    u32 lane = ptx::thread_index() % WARP, mine = p.multicast ? 2 * lane + scheduler.rank() : lane;
    drives = ptx::uniform(ptx::thread_index() / WARP) == ROLE;
    has_box = mine < p.boxes;
    const Box& box = p.box[has_box ? mine : 0];
    shared_at = 16 * box.shared_at;
    for (int d = 0; d < 5; ++d) box_at[d] = box.at[d];
    if (drives && lane == 0) ptx::prefetch_map(&p.map);
  }

  DEVICE void move(i32 (&to)[5], const i32 (&from)[5], u32 first_digit, u32 end_digit, u32 tile) const {
    for (int d = 0; d < 5; ++d) to[d] = from[d];
#pragma unroll 1
    for (u32 i = first_digit; i < end_digit; ++i) {
      const Digit& digit = p.digits[i];
      i32 distance = i32(digit.count.take_from(tile)) * digit.step;
      for (u32 d = 0; d < 5; ++d) to[d] += digit.dimension == d ? distance : 0;
    }
  }

  DEVICE void begin(const Work& work) {
    if (!drives) return;
    move(tile_at, box_at, 0, p.row_digits_end, ROLE == A ? work.m : work.n);
    move(tile_at, tile_at, p.k_digits_end, p.l_digits_end, work.l);
  }

  DEVICE void seek(u32 k) {
    if (drives) move(at, tile_at, p.row_digits_end, p.k_digits_end, k);
  }

  DEVICE void load(char* tile, u64* full) const {
    if (!drives) return;
    if (ptx::thread_index() % WARP == 0) ptx::arrive_expecting(full, p.tile_bytes);
    ptx::sync_warp();
    if (!has_box) return;
    if (p.multicast) ptx::copy_box_to_pair(tile + shared_at, &p.map, at, full);
    else ptx::copy_box(tile + shared_at, &p.map, at, full);
  }
};

}  // namespace einfold
