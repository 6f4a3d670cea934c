// How the block-sparse tiled kernel lays a stage out in shared memory, and multiplies it.
#pragma once
#include "numbers.cuh"

namespace einfold {

// Where a thread starts to read an operand's stage, and how.
struct Reading {
  u32 offset;
  bool conjugate;
};

// Each row is one line of DEPTH terms. Neither a fragment nor a copy in either direction has a bank conflict,
// so one kernel serves every layout of the operands.
template <class T> struct SwizzledLines {
  static constexpr int DEPTH = sizeof(T) == 16 ? 8 : 16, BYTES = DEPTH * sizeof(T), QUADS = DEPTH / 4;

  DEVICE static constexpr u32 turn(u32 row) {
    u32 round = row / (128 / BYTES);  // of the banks
    return round % QUADS * 4 + round / QUADS % 4;
  }

  // In bytes. Where the bits of two rows are apart, and those of two k, the offset of the sums is the XOR of the two.
  DEVICE static constexpr u32 offset(u32 row, u32 k) { return (row * DEPTH + (k ^ turn(row))) * sizeof(T); }

  DEVICE static T* at(u32 offset) { return reinterpret_cast<T*>(ptx::shared_memory() + offset); }

  // The last two should be constants.
  DEVICE static T* at(u32 first, u32 more_rows, u32 more_k) {
    return at(first ^ offset(more_rows, more_k) % BYTES) + more_rows * DEPTH;
  }

  DEVICE static T read(Reading from, u32 more_rows, u32 more_k) {
    return conjugate_if(from.conjugate, *at(from.offset, more_rows, more_k));
  }
};

// A warp's fragments of 16 x 8 results alternate with the other warps', so all have less to do in a narrow tile.
template <class T, int ROWS, int COLUMNS, int WARPS_M, int WARPS_N> struct Fragments {
  using Lines = SwizzledLines<T>;
  static constexpr int ROW_STEP = 16 * WARPS_M, COLUMN_STEP = 8 * WARPS_N;
  static constexpr int DOWN = ROWS / ROW_STEP, ACROSS = COLUMNS / COLUMN_STEP;
  u32 row, column;  // of the first
  u32 across;       // how many have results

  DEVICE Fragments(u32 warp, u32 columns)
      : row(warp % WARPS_M * 16), column(warp / WARPS_M * 8),
        across((columns + COLUMN_STEP - 1 - column) / COLUMN_STEP) {}

  // Calls take(that number, as a Constant). A product that is predicated off still occupies the tensor cores.
  template <int MOST = ACROSS, class Take> DEVICE void with_across(Take take) const {
    if constexpr (MOST > 1)
      if (across < MOST) return with_across<MOST - 1>(take);
    take(Constant<MOST>{});
  }
};

// By the f64 tensor cores.
struct SparseMma {
  template <class T> using Accumulator = Either<is_complex<T>, Complex<double>, double>;

  DEVICE static u32 column_of(u32 lane) { return lane / 4; }
  DEVICE static u32 k_of(u32 lane) { return lane % 4; }

  template <class F, int TERMS, int ACROSS>
  DEVICE static void add(double (&acc)[F::DOWN][F::ACROSS][4], Reading in_a, Reading in_b) {
    auto read = [](Reading from, int row, int k) { return double(F::Lines::read(from, row, k)); };
#pragma unroll
    for (int k = 0; k < TERMS; k += 8) {
      double a[4], b[ACROSS][2];
#pragma unroll
      for (int v = 0; v < 2 * ACROSS; ++v) b[v / 2][v % 2] = read(in_b, v / 2 * F::COLUMN_STEP, k + v % 2 * 4);
#pragma unroll
      for (int i = 0; i < F::DOWN; ++i) {
        for (int v = 0; v < 4; ++v) a[v] = read(in_a, i * F::ROW_STEP + v % 2 * 8, k + v / 2 * 4);
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) ptx::mma(acc[i][j][0], acc[i][j][1], acc[i][j][2], acc[i][j][3], a, b[j]);
      }
    }
  }

  // An instruction's eight terms are the real and the imaginary parts of four.
  template <class F, int TERMS, int ACROSS>
  DEVICE static void add(Complex<double> (&acc)[F::DOWN][F::ACROSS][4], Reading in_a, Reading in_b) {
    auto read = [](Reading from, int row, int k) { return convert<Complex<double>>(F::Lines::read(from, row, k)); };
#pragma unroll 1
    for (int k = 0; k < TERMS; k += 4) {
      Complex<double> b[ACROSS];
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) b[j] = read(in_b, j * F::COLUMN_STEP, k);
#pragma unroll
      for (int i = 0; i < F::DOWN; ++i) {
        Complex<double> upper = read(in_a, i * F::ROW_STEP, k), lower = read(in_a, i * F::ROW_STEP + 8, k);
        double for_re[] = {upper.re, lower.re, negate_if(true, upper.im), negate_if(true, lower.im)};
        double for_im[] = {upper.im, lower.im, upper.re, lower.re};
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) {
          auto& d = acc[i][j];
          ptx::mma(d[0].re, d[1].re, d[2].re, d[3].re, for_re, {b[j].re, b[j].im});
          ptx::mma(d[0].im, d[1].im, d[2].im, d[3].im, for_im, {b[j].re, b[j].im});
        }
      }
    }
  }
};

// By the ordinary cores, for 32-bit types where f64 is slow.
struct SparseFma {
  template <class T> using Accumulator = T;

  DEVICE static u32 column_of(u32 lane) { return lane % 4 * 2; }
  DEVICE static u32 k_of(u32) { return 0; }

  template <class F, int TERMS, int ACROSS, class T>
  DEVICE static void add(T (&acc)[F::DOWN][F::ACROSS][4], Reading in_a, Reading in_b) {
#pragma unroll 2
    for (int k = 0; k < TERMS; ++k) {
      T a[2 * F::DOWN], b[2 * ACROSS];
#pragma unroll
      for (int v = 0; v < 2 * F::DOWN; ++v) a[v] = F::Lines::read(in_a, v / 2 * F::ROW_STEP + v % 2 * 8, k);
#pragma unroll
      for (int v = 0; v < 2 * ACROSS; ++v) b[v] = F::Lines::read(in_b, v / 2 * F::COLUMN_STEP + v % 2, k);
#pragma unroll
      for (int v = 0; v < 4 * F::DOWN * ACROSS; ++v) {
        int i = v / 4 % F::DOWN, j = v / 4 / F::DOWN;
        acc[i][j][v % 4] = add_term<T>(acc[i][j][v % 4], a[2 * i + v % 4 / 2], b[2 * j + v % 2]);
      }
    }
  }
};

}  // namespace einfold
