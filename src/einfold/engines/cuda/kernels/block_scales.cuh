// Scales that vary along K. They are constant over a k-tile, so they travel in its stage, and multiply its products as
// those leave the tensor cores.
#pragma once
#include "mainloop.cuh"

namespace einfold {

// The f32 scale of a tile's rows or of its columns: COUNT elements, or none, each for SHARE of them.
template <Role ROLE, bool OF_ROWS, int COUNT_, int SHARE_> struct SideScale {
  static constexpr int COUNT = COUNT_, SHARE = SHARE_, ARRIVALS = COUNT ? WARP : 0;

  DEVICE static float read(const char* scales, u32 position) {
    if constexpr (COUNT == 0) return 1;
    return reinterpret_cast<const float*>(scales)[COUNT > 1 ? position / SHARE : 0];
  }

  // The producer, which one warp drives. Its offsets count elements, of which a scale spans fewer than 2^29.
  struct Loader {
    static constexpr int PER_LANE = greater(ceil_div(COUNT, WARP), 1);
    static constexpr i32 MISSING = 1 << 30;

    const u32& in_stage;
    const Tensors& tensors;
    bool drives;
    u32 lane = ptx::thread_index() % WARP, first_k = 0;
    i32 of_my_k = 0, offsets[PER_LANE] = {};

    template <class Work> DEVICE void begin(const Work& work, u32) {
      if (!(COUNT && drives)) return;
      constexpr int BATCH = PER_LANE % 2 ? 1 : 2;
      i64 origin = work.template origin<ROLE>(tensors), found[BATCH];
#pragma unroll
      for (int first = 0; first < PER_LANE; first += BATCH) {
        work.template locate<ROLE, OF_ROWS>(found, tensors, (first * WARP + lane) * SHARE, WARP * SHARE);
        for (int i = 0; i < BATCH; ++i) offsets[first + i] = exists(found[i]) ? i32(origin + found[i]) >> 2 : MISSING;
      }
    }

    template <class Work> DEVICE u32 seek(const Work&, u32 k) {
      if (COUNT && drives) first_k = k, of_my_k = i32(tensors.space.offset<ROLE>(tensors.k, k + lane, 0));
      return k + WARP;
    }

    DEVICE void load(char* stage, u64* full, u32 k) const {
      if (!(COUNT && drives)) return;
      const char* base = tensors.operands.address[ROLE];
      auto scales = reinterpret_cast<const float*>(base + ptx::from_lane(of_my_k, k - first_k));
      float* mine = reinterpret_cast<float*>(stage + in_stage) + lane;
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i)
        if (COUNT % WARP == 0 || lane + i * WARP < COUNT)
          ptx::copy_async<4>(mine + i * WARP, scales + offsets[i], offsets[i] != MISSING);
      ptx::arrive_after_copies(full);
    }
  };
};

template <class Params> struct WithScales : Params { u32 row_scales_at, column_scales_at; };  // in a stage

template <Role OF_ROWS, int ROW_COUNT, int ROW_SHARE, Role OF_COLUMNS, int COLUMN_COUNT, int COLUMN_SHARE>
struct BlockScales {
  using Rows = SideScale<OF_ROWS, true, ROW_COUNT, ROW_SHARE>;
  using Columns = SideScale<OF_COLUMNS, false, COLUMN_COUNT, COLUMN_SHARE>;
  static constexpr int ARRIVALS = Rows::ARRIVALS + Columns::ARRIVALS;

  // What a thread needs for a row of blocks. It reads as much as it can before the products are ready.
  template <class Params> struct Factors {
    static constexpr bool READS_LATE = COLUMN_COUNT > 1 && COLUMN_SHARE == 1;
    static constexpr int EARLY = READS_LATE ? 1 : greater(COLUMN_COUNT, 1);

    const char* of_columns;
    float early[EARLY][2];

    DEVICE Factors(const Params& p, const char* stage, u32 first_row) : of_columns(stage + p.column_scales_at) {
      u32 row = first_row + (ROW_SHARE == 1 ? ptx::thread_index() % WARP / 4 : 0);
      for (int i = 0; i < 2; ++i) {
        float of_row = Rows::read(stage + p.row_scales_at, row + (ROW_SHARE == 1 ? 8 * i : 0));
        for (int c = 0; c < EARLY; ++c)
          early[c][i] = of_row * (READS_LATE ? 1 : Columns::read(of_columns, c * COLUMN_SHARE));
      }
    }

    // For the four accumulators of block j.
    DEVICE Vector<float, 4> of(int j) const {
      const float* mine = early[EARLY > 1 ? 8 * j / COLUMN_SHARE : 0];
      if constexpr (!READS_LATE) return {{mine[0], mine[0], mine[1], mine[1]}};
      u64 bits = reinterpret_cast<const u64*>(of_columns)[4 * j + ptx::thread_index() % 4];
      auto pair = bit_cast<Vector<float, 2>>(bits);
      return {{mine[0] * pair.at[0], mine[0] * pair.at[1], mine[1] * pair.at[0], mine[1] * pair.at[1]}};
    }
  };
};

}  // namespace einfold
