// Which tiles a persistent block computes, and in what order.
#pragma once
#include "index.cuh"

namespace einfold {

struct Work { u32 m, n, l, slice, first_k, end_k; };  // in tiles

// Clusters take units of work in turn. Units go down a band of tile rows before they move along N, so that the
// tiles in flight share their operands in L2. Each slice of K is a unit of its own.
struct Scheduler {
  u32 units;
  u32 cluster_m, cluster_n;
  Divisor units_per_slice, slices, units_per_band, band_height, last_band_height;
  u32 last_band, columns;
  u32 k_tiles_per_slice, longer_slices;

  DEVICE u32 cluster_size() const { return cluster_m * cluster_n; }
  DEVICE u32 rank() const { return ptx::block_index() & (cluster_size() - 1); }

  template <class Visit> DEVICE void for_each(Visit visit) const {
    u32 halve = cluster_size() - 1;
#pragma unroll 1
    for (u32 unit = ptx::block_index() >> halve; unit < units; unit += ptx::block_count() >> halve) visit(work(unit));
  }

  DEVICE Work work(u32 unit) const {
    u32 band = units_per_slice.take_from(unit);
    u32 slice = slices.take_from(unit);
    u32 column = units_per_band.take_from(band);
    u32 row = band * band_height.value + (band == last_band ? last_band_height : band_height).take_from(column);
    if (band & 1) column = columns - 1 - column;  // turn round where B is still in L2
    u32 first_k = slice * k_tiles_per_slice + lesser(slice, longer_slices);
    return {row * cluster_m + (rank() & (cluster_m - 1)), column * cluster_n + (rank() & (cluster_n - 1)), unit, slice,
            first_k, first_k + k_tiles_per_slice + (slice < longer_slices)};
  }
};

}  // namespace einfold
