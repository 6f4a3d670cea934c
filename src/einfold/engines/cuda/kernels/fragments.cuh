// mma.sync's operands, loaded straight from global memory. Eight lanes lie along a tile's rows, and four along K.
//
// An instruction does not care which rows and terms its lanes hold, so a lane takes neighbours that one load can bring.
#pragma once
#include "few_modes.cuh"

namespace einfold {

constexpr i32 PAST_THE_END = i32(1u << 31);  // in place of a term's offset

// So many lanes take `run` neighbouring places each, and then do so again. This is the i-th place of one of them.
template <int LANES> DEVICE u32 place_of(u32 lane, u32 i, u32 run) {
  return (i & -run) * LANES + lane * run + (i & run - 1);
}

// The reverse, for runs of up to 4 rows: the instructions' row that has this one of the tile.
DEVICE u32 instruction_row(u32 row, u32 run) { return (row >> run / 2) % 8 + 8 * ((row / 8 & -run) + (row & run - 1)); }

// What one load brings of an operand. At most one of the two is above 1.
struct VectorShape { u32 rows, terms; };
template <int ROWS_, int TERMS_> struct FixedShape { static constexpr int ROWS = ROWS_, TERMS = TERMS_; };

// A lane's ROWS by TERMS of a k-tile.
template <class Element, int ROWS, int TERMS, class Shape> struct Fragment {
  static constexpr int HIGH = Shape::ROWS, DEEP = Shape::TERMS, BYTES = HIGH * DEEP * sizeof(Element);

  const char* rows[ROWS / HIGH];
  u32 words[ROWS / HIGH][TERMS / DEEP][ceil_div(BYTES, 4)];

  // Each lane gives the offset of the row that has its number.
  DEVICE Fragment(const char* origin, i32 offset, u32 lane) {
    for (int r = 0; r < ROWS; r += HIGH)
      rows[r / HIGH] = ptx::pinned_global(origin + ptx::from_lane(offset, place_of<8>(lane / 4, r, HIGH)));
  }

  // Lane 4t + q gives the offset of the t-th term of those lanes that are q-th along K.
  DEVICE void load(i32 offset, u32 lane) {
#pragma unroll
    for (int t = 0; t < TERMS; t += DEEP) {
      i32 term = ptx::from_lane(offset, 4 * t + lane % 4);
#pragma unroll
      for (int r = 0; r < ROWS / HIGH; ++r)
        ptx::load_global<BYTES>(words[r][t / DEEP], rows[r] + term, term != PAST_THE_END);
    }
  }

  DEVICE const u32* word(int r, int t) const {
    return words[r / HIGH][t / DEEP] + (r % HIGH + t % DEEP) * sizeof(Element) / 4;
  }

  DEVICE Element at(int r, int t) const {
    Element element;
    memcpy(&element, word(r, t), sizeof element);
    return element;
  }

  // Terms t and t + 1 of a 16-bit type.
  DEVICE u32 pair(int r, int t) const {
    return DEEP > 1 ? *word(r, t) : ptx::pick_bytes(*word(r, t), *word(r, t + 1), r % HIGH % 2 ? 0x7632 : 0x5410);
  }
};

// Adds the product of rows r and r + 1 of A and row c of B to a block, in m16n8k16 for 16-bit types.
template <class Element, int TERMS, class FragmentA, class FragmentB>
DEVICE void multiply(float (&d)[4], const FragmentA& a, int r, const FragmentB& b, int c, const Operands&) {
#pragma unroll
  for (int t = 0; t < TERMS; t += 4)
    ptx::mma_of_halves<Element>(d, {a.pair(r, t), a.pair(r + 1, t), a.pair(r, t + 2), a.pair(r + 1, t + 2)},
                                {b.pair(c, t), b.pair(c, t + 2)});
}

// Other types multiply in f64's m16n8k8.
template <class Element, int TERMS, class Sum, class FragmentA, class FragmentB>
DEVICE void multiply(Sum (&d)[4], const FragmentA& a, int r, const FragmentB& b, int c, const Operands& operands) {
  auto wide = [&](Role role, Element x) {
    return convert<Complex<double>>(conjugate_if(operands.is_conjugated(role), x));
  };
#pragma unroll
  for (int t = 0; t < TERMS; t += 2) {
    double a_re[4], a_im[4], b_re[2], b_im[2];
    for (int v = 0; v < 4; ++v) {
      auto x = wide(A, a.at(r + v % 2, t + v / 2)), y = wide(B, b.at(c, t + v / 2));
      a_re[v] = x.re, a_im[v] = x.im, b_re[v / 2] = y.re, b_im[v / 2] = y.im;
    }
    if constexpr (is_complex<Sum>) {
      ptx::mma(d[0].re, d[1].re, d[2].re, d[3].re, a_re, b_re);
      ptx::mma(d[0].im, d[1].im, d[2].im, d[3].im, a_re, b_im);
      ptx::mma(d[0].re, d[1].re, d[2].re, d[3].re, a_im, {negate_if(true, b_im[0]), negate_if(true, b_im[1])});
      ptx::mma(d[0].im, d[1].im, d[2].im, d[3].im, a_im, b_re);
    } else {
      ptx::mma(d[0], d[1], d[2], d[3], a_re, b_re);
    }
  }
}

}  // namespace einfold
