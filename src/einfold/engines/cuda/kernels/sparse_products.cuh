// How the block-sparse tiled kernel lays a stage out in shared memory, and multiplies it.
#pragma once
#include "numbers.cuh"

namespace einfold {

// Each row is one line of 128 bytes along K. Neither a fragment nor a copy in either direction has a bank conflict,
// so one kernel serves every layout of the operands.
template <class T> struct SwizzledLines {
  static constexpr int DEPTH = 128 / sizeof(T), QUADS = DEPTH / 4;

  DEVICE static u32 turn(u32 row) { return row % QUADS * 4 + row / QUADS % 4; }

  // Element (row + more_rows, k + more_k) of the tile that starts so many bytes into shared memory. The last two
  // should be constants, whose low bits are clear in the first two.
  DEVICE static T* at(u32 tile, u32 row, u32 k, u32 more_rows, u32 more_k) {
    u32 own = tile + (row * DEPTH + (k ^ turn(row))) * sizeof(T);
    return reinterpret_cast<T*>(ptx::shared_memory() + (own ^ (more_k ^ turn(more_rows)) * u32(sizeof(T)))) +
           more_rows * DEPTH;
  }
};

// A warp's fragments of 16 x 8 results alternate with the other warps', so all have less to do in a partial tile.
template <class T, int ROWS, int COLUMNS, int WARPS_M, int WARPS_N> struct Fragments {
  static constexpr int ROW_STEP = 16 * WARPS_M, COLUMN_STEP = 8 * WARPS_N;
  static constexpr int DOWN = ROWS / ROW_STEP, ACROSS = COLUMNS / COLUMN_STEP;
  u32 row, column;   // of the first
  i32 down, across;  // how many have results

  DEVICE Fragments(u32 warp, u32 rows, u32 columns)
      : row(warp % WARPS_M * 16), column(warp / WARPS_M * 8), down((rows + ROW_STEP - 1 - row) / ROW_STEP),
        across((columns + COLUMN_STEP - 1 - column) / COLUMN_STEP) {}

  template <class Visit> DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (int j = 0; j < ACROSS; ++j)
#pragma unroll
      for (int i = 0; i < DOWN; ++i)
        if (i < down && j < across) visit(i, j);
  }

  DEVICE static T read(u32 tile, u32 row, u32 k, u32 more_rows, u32 more_k, bool conjugate) {
    return conjugate_if(conjugate, *SwizzledLines<T>::at(tile, row, k, more_rows, more_k));
  }
};

// Eight terms by the f64 tensor cores.
struct SparseMma {
  template <class T> using Accumulator = Either<is_complex<T>, Complex<double>, double>;

  template <class F, class Sum>
  DEVICE static void add(Sum (&acc)[F::DOWN][F::ACROSS][4], const F& own, u32 in_a, u32 in_b, int k,
                         bool conjugate_a, bool conjugate_b) {
    u32 lane = ptx::thread_index() % WARP, row = own.row + lane / 4, column = own.column + lane / 4;
    double a_re[F::DOWN][4], a_im[F::DOWN][4], b_re[F::ACROSS][2], b_im[F::ACROSS][2];
#pragma unroll
    for (int v = 0; v < 4 * F::DOWN; ++v) {
      auto a = F::read(in_a, row, lane % 4, v / 4 * F::ROW_STEP + v % 2 * 8, k + v % 4 / 2 * 4, conjugate_a);
      a_re[v / 4][v % 4] = convert<Complex<double>>(a).re, a_im[v / 4][v % 4] = convert<Complex<double>>(a).im;
    }
#pragma unroll
    for (int v = 0; v < 2 * F::ACROSS; ++v) {
      auto b = F::read(in_b, column, lane % 4, v / 2 * F::COLUMN_STEP, k + v % 2 * 4, conjugate_b);
      b_re[v / 2][v % 2] = convert<Complex<double>>(b).re, b_im[v / 2][v % 2] = convert<Complex<double>>(b).im;
    }
    own.for_each([&](int i, int j) {
      auto& d = acc[i][j];
      if constexpr (is_complex<Sum>) {
        ptx::mma(d[0].re, d[1].re, d[2].re, d[3].re, a_re[i], b_re[j]);
        ptx::mma(d[0].im, d[1].im, d[2].im, d[3].im, a_re[i], b_im[j]);
        ptx::mma(d[0].re, d[1].re, d[2].re, d[3].re, a_im[i], {negate_if(true, b_im[j][0]), negate_if(true, b_im[j][1])});
        ptx::mma(d[0].im, d[1].im, d[2].im, d[3].im, a_im[i], b_re[j]);
      } else {
        ptx::mma(d[0], d[1], d[2], d[3], a_re[i], b_re[j]);
      }
    });
  }
};

// The same by the ordinary cores, for 32-bit types where f64 is slow.
struct SparseFma {
  template <class T> using Accumulator = T;

  template <class F, class T>
  DEVICE static void add(T (&acc)[F::DOWN][F::ACROSS][4], const F& own, u32 in_a, u32 in_b, int first,
                         bool conjugate_a, bool conjugate_b) {
    u32 lane = ptx::thread_index() % WARP, row = own.row + lane / 4, column = own.column + lane % 4 * 2;
#pragma unroll 2
    for (int k = first; k < first + 8; ++k) {
      T a[2 * F::DOWN], b[2 * F::ACROSS];
#pragma unroll
      for (int v = 0; v < 2 * F::DOWN; ++v) a[v] = F::read(in_a, row, k, v / 2 * F::ROW_STEP + v % 2 * 8, 0, conjugate_a);
#pragma unroll
      for (int v = 0; v < 2 * F::ACROSS; ++v)
        b[v] = F::read(in_b, column, k, v / 2 * F::COLUMN_STEP + v % 2, 0, conjugate_b);
#pragma unroll
      for (int v = 0; v < 4 * F::DOWN * F::ACROSS; ++v) {
        int i = v / 4 % F::DOWN, j = v / 4 / F::DOWN;
        acc[i][j][v % 4] = add_term<T>(acc[i][j][v % 4], a[2 * i + v % 4 / 2], b[2 * j + v % 2]);
      }
    }
  }
};

}  // namespace einfold
