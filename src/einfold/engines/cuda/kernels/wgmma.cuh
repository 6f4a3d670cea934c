// The mainloops for Hopper's tensor cores: two warpgroups multiply straight from shared memory.
#pragma once
#include "block_scales.cuh"

namespace einfold {

// How wgmma finds one operand in a stage. Distances count 16 bytes, as a descriptor's address does.
struct Matrix {
  u32 next_64_rows, next_plane;
  u32 high, low[8];  // the descriptor of each 32 bytes of K, with the address counted from the start of the stage

  DEVICE u64 descriptor(int step, u32 distance) const {
    return bit_cast<u64>(Vector<u32, 2>{{low[step] + distance, high}});
  }
};

struct WgmmaParams { Matrix a, b; };

template <int BLOCKS, class Accumulator, int ALL> DEVICE auto& first_blocks(Accumulator (&blocks)[ALL][4]) {
  return reinterpret_cast<Accumulator(&)[BLOCKS][4]>(blocks);
}

// What the mainloops share.
template <class TileA, class TileB, class Scales_ = NoScales> struct WarpgroupProducts {
  using Scales = Scales_;
  using Params = Either<same<Scales, NoScales>, ParamsFor<WgmmaParams, TileA>, WithScales<WgmmaParams>>;
  static constexpr int ROWS = TileA::ROWS, COLUMNS = TileB::ROWS, ROW_STEP = 64, COLUMN_STEP = 8;
  static constexpr int ROW_BLOCKS = ROWS / 128, COLUMN_BLOCKS = COLUMNS / 8, RELEASES = 1;
  static constexpr int STEPS = TileB::DEPTH * sizeof(typename TileB::Element) / 32;

  DEVICE static u32 first_row(u32 warp) { return warp / 4 * (ROWS / 2) + warp % 4 * 16; }
  DEVICE static u32 first_column(u32) { return 0; }

  // Waits for a stage, and returns its address as a descriptor counts it.
  template <bool GATHERED> DEVICE static u32 acquire(const Ring& stages) {
    u32 first = (ptx::shared_address(stages.shared + stages.place.data_at) & 0x3ffff) >> 4;
    u32 address = first + stages.index * (stages.place.buffer_bytes >> 4);
    stages.wait_until_full();
    if constexpr (GATHERED) ptx::fence_async_proxy();
    return address;
  }

  // A block's producer may write into its partner's stage, so both hear that a stage is free.
  DEVICE static void release(u64* empty, const Cluster& cluster) {
    u32 lane = ptx::thread_index() % WARP;
    if (lane < cluster.size()) ptx::arrive_in_block(empty, lane);
  }

  // `a` and `b` are distances from the descriptors' addresses.
  template <bool A_K_MAJOR, bool B_K_MAJOR, class Blocks>
  DEVICE static void multiply(Blocks& d, const WgmmaParams& p, u32 a, u32 b, int step, bool add) {
    ptx::wgmma<typename TileA::Element, typename TileB::Element, A_K_MAJOR, B_K_MAJOR>(
        d, p.a.descriptor(step, a), p.b.descriptor(step, b), add);
  }

  // Visits the number of blocks of columns to multiply. Each width of a ragged tile has its own copy of the visitor.
  template <int WIDTH = COLUMNS, class Work, class Visit>
  DEVICE static void with_blocks(const Work& work, Visit visit) {
    // Narrow ones wait for A whatever their width, so they get fewer copies.
    constexpr int NARROWER = WIDTH - (WIDTH > 128 ? RAGGED_STEP : RAGGED_BOX);
    if constexpr (Work::RAGGED == Ragged::columns && NARROWER > 0)
      if (work.count <= NARROWER) return with_blocks<NARROWER>(work, visit);
    visit(Constant<WIDTH / 8>{});
  }

  template <class Accumulators> DEVICE static void pin(Accumulators& acc) {
#pragma unroll
    for (auto& blocks : acc) for_each_accumulator<COLUMN_BLOCKS>([&](int j, int v) { ptx::pin(blocks[j][v]); });
  }

  // Older compilers run the wgmmas one at a time if accumulators start out undefined.
  template <class Accumulators> DEVICE static void define(Accumulators& acc) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
    clear(acc), pin(acc);
#endif
  }

  // One stage's products for a row of blocks, on their way from the tensor cores to the accumulators.
  template <int BLOCKS, int PARTS = 1> struct Promotion {
    typename Scales::template Factors<Params> factors;
    u64* empty;
    float partial[BLOCKS * PARTS][4];

    DEVICE Promotion(const Params& p, const Ring& stages, u32 first_row)
        : factors(p, stages.data(), first_row), empty(stages.empty()) {}

    // So many groups of wgmmas may have been started since.
    template <int LATER, class Accumulator>
    DEVICE void add_to(Accumulator (&acc)[COLUMN_BLOCKS][4], const Cluster& cluster, bool frees_stage) {
      ptx::wgmma_wait<LATER>();
      if (frees_stage && !factors.READS_LATE) free_stage(cluster);
      for_each_accumulator<BLOCKS * PARTS>([&](int j, int v) { ptx::pin(partial[j][v]); });
      for_each_accumulator<BLOCKS>([&](int j, int v) {
        if constexpr (PARTS == 2) acc[j][v] = plus(acc[j][v], {partial[j][v], partial[BLOCKS + j][v]});
        else acc[j][v] += partial[j][v] * factors.of(j).at[v];
      });
      if (frees_stage && factors.READS_LATE) free_stage(cluster);
    }

    DEVICE void free_stage(const Cluster& cluster) const {
      if constexpr (!same<Scales, NoScales>) ptx::sync_warp();  // one lane frees the scales that all have read
      release(empty, cluster);
    }
  };
};

// All of K is summed in the tensor cores.
template <class Sum_, class TileA, class TileB> struct Wgmma : WarpgroupProducts<TileA, TileB> {
  using Base = WarpgroupProducts<TileA, TileB>;
  using Accumulator = Sum_;
  static constexpr int ACC_REGISTERS = Base::ROW_BLOCKS * Base::COLUMN_BLOCKS * 4;

  template <bool GATHERED, class Accumulators, class Work>
  DEVICE static void run(Accumulators& acc, const typename Base::Params& p, const Tensors&, const Cluster& cluster,
                         const Work& work, Ring& stages, u32 warp) {
    u32 my_rows = warp / 4 * Base::ROW_BLOCKS * p.a.next_64_rows;
    Base::define(acc);
    with_layouts<TileA, TileB>(p, [&](auto a, auto b) {
      Base::with_blocks(work, [&](auto blocks) {
        // No work is empty. With ways round several loops, ptxas would run the wgmmas one at a time.
        constexpr bool HAS_SEVERAL = is_either_major<TileA> || Work::RAGGED != Ragged::none;
        if (HAS_SEVERAL && work.first_k >= work.end_k) __builtin_unreachable();
#pragma unroll 1
        for (u32 k = work.first_k; k < work.end_k; ++k, stages.advance()) {
          u32 stage = Base::template acquire<GATHERED>(stages);
          ptx::wgmma_fence();
#pragma unroll
          for (int step = 0; step < Base::STEPS; ++step)
#pragma unroll
            for (int i = 0; i < Base::ROW_BLOCKS; ++i)
              Base::template multiply<decltype(a)::K_MAJOR, decltype(b)::K_MAJOR>(
                  first_blocks<decltype(blocks)::value>(acc[i]), p, stage + my_rows + i * p.a.next_64_rows, stage, step,
                  step || k != work.first_k);
          ptx::wgmma_commit();
          ptx::wgmma_wait<1>();
          if (k != work.first_k) Base::release(stages.previous_empty(), cluster);
        }
        ptx::wgmma_wait<0>();
      });
    });
    Base::release(stages.previous_empty(), cluster);
    Base::pin(acc);
  }
};

// Tensor cores truncate as they add, and keep only some 14 bits for fp8. Here they sum one stage at a time, and
// ordinary cores add the stages up, times any block scales, while the other warpgroup has the tensor cores.
//
// With three PIECES, the operands are f32 or c64 split into planes of bf16 (see `Pieces` in pack.cuh).
// A complex product is [re | im] = a.re [b.re | b.im] + a.im [-b.im | b.re]: one wgmma spans two planes of B.
template <class Sum_, class TileA, class TileB, int PIECES, class Scales_ = NoScales>
struct PromotingWgmma : WarpgroupProducts<TileA, TileB, Scales_> {
  using Base = WarpgroupProducts<TileA, TileB, Scales_>;
  using Accumulator = Sum_;
  static constexpr int PARTS = is_complex<Accumulator> ? 2 : 1;
  static constexpr int ACC_REGISTERS = (Base::ROW_BLOCKS + 1) * Base::COLUMN_BLOCKS * PARTS * 4;
  // A narrow tile has the registers to read one stage's scales while the next stage is multiplied.
  static constexpr bool TAKES_TWO_STAGES =
      Scales_::template Factors<typename Base::Params>::READS_LATE && Base::ROW_BLOCKS == 1 && Base::COLUMNS <= 96;

  // The smallest products come first, so that what is truncated from them is far below the result's last place.
  template <bool A_K_MAJOR, bool B_K_MAJOR, class Blocks>
  DEVICE static void multiply_pieces(Blocks& partial, const WgmmaParams& p, u32 a, u32 b) {
    bool add = false;
#pragma unroll
    for (int order = PIECES - 1; order >= 0; --order)
#pragma unroll
      for (int piece = 0; piece <= order; ++piece)
#pragma unroll
        for (int i = 0; i < PARTS * Base::STEPS; ++i, add = true) {
          int part = i / Base::STEPS, plane_b = PARTS == 2 ? 3 * (order - piece) + 1 - part : order - piece;
          Base::template multiply<A_K_MAJOR, B_K_MAJOR>(partial, p, a + (piece * PARTS + part) * p.a.next_plane,
                                                        b + plane_b * p.b.next_plane, i % Base::STEPS, add);
        }
  }

  template <bool GATHERED, class Accumulators, class Work>
  DEVICE static void run(Accumulators& acc, const typename Base::Params& p, const Tensors&, const Cluster& cluster,
                         const Work& work, Ring& stages, u32 warp) {
    u32 my_rows = warp / 4 * Base::ROW_BLOCKS * p.a.next_64_rows;
    clear(acc);
    with_layouts<TileA, TileB>(p, [&](auto a, auto b) {
      Base::with_blocks(work, [&](auto blocks) {
        using Promotion = typename Base::template Promotion<decltype(blocks)::value, PARTS>;
        auto start = [&](Promotion& promotion, u32 stage, int i) {
          ptx::wgmma_fence();
          multiply_pieces<decltype(a)::K_MAJOR, decltype(b)::K_MAJOR>(
              promotion.partial, p, stage + my_rows + i * p.a.next_64_rows, stage);
          ptx::wgmma_commit();
        };
        u32 k = work.first_k;
#pragma unroll 1
        for (; TAKES_TWO_STAGES && k + 2 <= work.end_k; k += 2, stages.advance()) {
          u32 stage = Base::template acquire<GATHERED>(stages);
          Promotion first(p, stages, Base::first_row(warp));
          start(first, stage, 0);
          stages.advance(), stage = Base::template acquire<GATHERED>(stages);
          Promotion second(p, stages, Base::first_row(warp));
          start(second, stage, 0);
          first.template add_to<1>(acc[0], cluster, true);
          second.template add_to<0>(acc[0], cluster, true);
        }
#pragma unroll 1
        for (; k < work.end_k; ++k, stages.advance()) {
          u32 stage = Base::template acquire<GATHERED>(stages);
#pragma unroll
          for (int i = 0; i < Base::ROW_BLOCKS; ++i) {
            Promotion promotion(p, stages, Base::first_row(warp) + i * Base::ROW_STEP);
            start(promotion, stage, i);
            promotion.template add_to<0>(acc[i], cluster, i == Base::ROW_BLOCKS - 1);
          }
        }
      });
    });
  }
};

}  // namespace einfold
