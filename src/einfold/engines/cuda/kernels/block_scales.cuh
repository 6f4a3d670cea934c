// Scales that vary along K. They are constant over a k-tile, so they travel in its stage, and multiply its products as
// those leave the tensor cores.
#pragma once
#include "mainloop.cuh"

namespace einfold {

struct ScalePlace { u32 in_stage, table_at; };

// The f32 scale of a tile's rows or of its columns: COUNT is one for each of them, 1 if they share it, or 0 for none.
template <Role ROLE, bool OF_ROWS, int COUNT> struct SideScale {
  static constexpr int ARRIVALS = COUNT ? WARP : 0;

  DEVICE static float read(const ScalePlace& place, const char* stage, u32 position) {
    if constexpr (COUNT == 0) return 1;
    return reinterpret_cast<const float*>(stage + place.in_stage)[COUNT > 1 ? position : 0];
  }

  // The producer. One warp drives it, and a lane keeps its offsets in a table. A scale spans less than 2 GiB.
  struct Loader {
    static constexpr int PER_LANE = ceil_div(COUNT, WARP);
    static constexpr i32 MISSING = -0x7fffffff - 1;

    const ScalePlace& place;
    const Tensors& tensors;
    bool drives = COUNT && ptx::warp_index() == (OF_ROWS ? A : B);
    u32 lane = ptx::thread_index() % WARP, first_k = 0;
    i32 of_my_k = 0;

    DEVICE i32* table() const { return reinterpret_cast<i32*>(ptx::shared_memory() + place.table_at); }

    template <class Work> DEVICE void begin(const Work& work, u32) {
      if (!drives) return;
      i64 origin = work.template origin<ROLE>(tensors), offset[1];
#pragma unroll 1
      for (u32 position = lane; position < COUNT; position += WARP) {
        work.template locate<ROLE, OF_ROWS>(offset, tensors, position, 0);
        table()[position] = exists(offset[0]) ? i32(origin + offset[0]) : MISSING;
      }
    }

    template <class Work> DEVICE u32 seek(const Work&, u32 k) {
      if (drives) first_k = k, of_my_k = i32(tensors.space.offset<ROLE>(tensors.k, k + lane, 0));
      return k + WARP;
    }

    DEVICE void load(char* stage, u64* full, u32 k) const {
      if (!drives) return;
      const char* scales = tensors.operands.address[ROLE] + ptx::from_lane(of_my_k, k - first_k);
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i)
        if (u32 position = lane + i * WARP; position < COUNT) {
          i32 offset = table()[position];
          ptx::copy_async<4>(stage + place.in_stage + 4 * position, scales + offset, offset != MISSING);
        }
      ptx::arrive_after_copies(full);
    }
  };
};

template <class Params> struct WithScales : Params { ScalePlace row_scales, column_scales; };

template <Role OF_ROWS, int ROWS, Role OF_COLUMNS, int COLUMNS> struct BlockScales {
  using Rows = SideScale<OF_ROWS, true, ROWS>;
  using Columns = SideScale<OF_COLUMNS, false, COLUMNS>;
  static constexpr int ARRIVALS = Rows::ARRIVALS + Columns::ARRIVALS;

  // What a thread needs for a row of blocks. It reads as much as it can before the products are ready.
  template <class Params> struct Factors {
    static constexpr bool READS_LATE = COLUMNS > 1;

    const Params& p;
    const char* stage;
    float of_row[2];

    DEVICE Factors(const Params& p, const char* stage, u32 first_row) : p(p), stage(stage) {
      float shared = READS_LATE ? 1 : Columns::read(p.column_scales, stage, 0);
      u32 row = first_row + ptx::thread_index() % WARP / 4;
      for (int i = 0; i < 2; ++i) of_row[i] = Rows::read(p.row_scales, stage, row + 8 * i) * shared;
    }

    DEVICE float of(int j, int v) const {
      if constexpr (!READS_LATE) return of_row[v / 2];
      const char* pair = stage + p.column_scales.in_stage + ptx::thread_index() % 4 * 8 + j * 32;
      return of_row[v / 2] * reinterpret_cast<const Vector<float, 2>*>(pair)->at[v % 2];
    }
  };
};

}  // namespace einfold
