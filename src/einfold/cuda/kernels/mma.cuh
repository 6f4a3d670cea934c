// The mainloop on f64 tensor cores, real or complex. f32 operands widen as they leave shared memory.
#pragma once
#include "ring.cuh"
#include "scheduler.cuh"

namespace einfold {

// Lines of PITCH elements. The planner pads them so that a fragment's loads meet no bank twice.
template <class Element_, int ROWS_, int DEPTH_, bool K_MAJOR_, int PITCH> struct PaddedTile {
  using Element = Element_;
  static constexpr int ROWS = ROWS_, DEPTH = DEPTH_;
  static constexpr bool K_MAJOR = K_MAJOR_;

  DEVICE static u32 at(u32 line, u32 place) { return (line * PITCH + place) * sizeof(Element); }
  DEVICE static char* moved(char* tile, u32 from, u32 lines, u32 places) { return tile + from + at(lines, places); }
  DEVICE static u32 of(u32 row, u32 k) { return K_MAJOR ? at(row, k) : at(k, row); }
};

// One thread's share of an operand of m16n8k8.
template <int N> struct Fragment {
  double re[N], im[N];

  template <class Tile> DEVICE void load(int i, const char* from, bool conjugate) {
    auto x = conjugate_if(conjugate, *reinterpret_cast<const typename Tile::Element*>(from));
    Complex<double> wide = convert<Complex<double>>(x);
    re[i] = wide.re, im[i] = wide.im;
  }
};

struct MmaParams { u32 b_at; };

// Eight warps, in WARP_COLUMNS columns that take blocks of 8 in turn.
template <class TileA, class TileB, int WARP_COLUMNS> struct Mma {
  using Params = MmaParams;
  static constexpr bool COMPLEX_A = is_complex<typename TileA::Element>, COMPLEX_B = is_complex<typename TileB::Element>;
  using Sum = Either<COMPLEX_A || COMPLEX_B, Complex<double>, double>;
  static constexpr int ROWS = TileA::ROWS, COLUMNS = TileB::ROWS, ROW_STEP = 16, COLUMN_STEP = 8 * WARP_COLUMNS;
  static constexpr int ROW_BLOCKS = ROWS * WARP_COLUMNS / 128, COLUMN_BLOCKS = COLUMNS / COLUMN_STEP;
  using Sums = Sum[ROW_BLOCKS][COLUMN_BLOCKS][4];

  DEVICE static u32 first_row(u32 warp) { return warp / WARP_COLUMNS * ROW_BLOCKS * ROW_STEP; }
  DEVICE static u32 first_column(u32 warp) { return warp % WARP_COLUMNS * 8; }

  DEVICE static void multiply(Sum (&d)[4], const Fragment<4>& a, const Fragment<2>& b) {
    if constexpr (is_complex<Sum>) {
      ptx::mma(d[0].re, d[1].re, d[2].re, d[3].re, a.re, b.re);
      if (COMPLEX_B) ptx::mma(d[0].im, d[1].im, d[2].im, d[3].im, a.re, b.im);
      if (COMPLEX_A && COMPLEX_B) ptx::mma(d[0].re, d[1].re, d[2].re, d[3].re, a.im, {-b.im[0], -b.im[1]});
      if (COMPLEX_A) ptx::mma(d[0].im, d[1].im, d[2].im, d[3].im, a.im, b.re);
    } else {
      ptx::mma(d[0], d[1], d[2], d[3], a.re, b.re);
    }
  }

  template <bool GATHERED>
  DEVICE static void run(Sums& sums, const Params& p, const Tensors& tensors, const Scheduler&, const Work& work,
                         Ring& stages, u32 warp) {
    u32 quad = ptx::thread_index() % WARP / 4, in_quad = ptx::thread_index() % 4;
    u32 my_a = TileA::of(first_row(warp) + quad, in_quad), my_b = p.b_at + TileB::of(first_column(warp) + quad, in_quad);
#pragma unroll
    for (int v = 0; v < ROW_BLOCKS * COLUMN_BLOCKS * 4; ++v) sums[v / 4 / COLUMN_BLOCKS][v / 4 % COLUMN_BLOCKS][v % 4] = {};

#pragma unroll 1
    for (u32 k_tile = work.first_k; k_tile < work.end_k; ++k_tile, stages.advance()) {
      stages.wait_until_full();
      const char *tile_a = stages.data() + my_a, *tile_b = stages.data() + my_b;
#pragma unroll
      for (int k = 0; k < TileA::DEPTH; k += 8) {
        Fragment<4> a[ROW_BLOCKS];
#pragma unroll
        for (int v = 0; v < ROW_BLOCKS * 4; ++v)
          a[v / 4].template load<TileA>(v % 4, tile_a + TileA::of(v / 4 * ROW_STEP + v % 2 * 8, k + v % 4 / 2 * 4),
                                        tensors.conjugate[A]);
#pragma unroll
        for (int j = 0; j < COLUMN_BLOCKS; ++j) {
          Fragment<2> b;
#pragma unroll
          for (int v = 0; v < 2; ++v) b.load<TileB>(v, tile_b + TileB::of(j * COLUMN_STEP, k + v * 4), tensors.conjugate[B]);
#pragma unroll
          for (int i = 0; i < ROW_BLOCKS; ++i) multiply(sums[i][j], a[i], b);
        }
      }
      arrive_as_warp(stages.empty());
    }
  }
};

}  // namespace einfold
