// mma.sync, and ldmatrix, which loads its fragments.
#include "tensor_cores.h"

namespace machine {
namespace {

// One lane's part of an m16n8 product: four registers of A and two of B, with one or two elements in each.
struct Fragments {
  u32 per_register;
  double d[4], a[8], b[4];
};

void multiply_fragments(void* const* offers) {
  double a[WARP_ROWS][16], b[8][16];
  u32 packed = static_cast<Fragments*>(offers[0])->per_register;
  for (u32 lane = 0; lane < WARP; ++lane) {
    const auto& mine = *static_cast<Fragments*>(offers[lane]);
    auto k_of = [=](u32 half, u32 v) { return (4 * half + lane % 4) * packed + v % packed; };
    for (u32 v = 0; v < 4 * packed; ++v) a[lane / 4 + 8 * (v / packed % 2)][k_of(v / packed / 2, v)] = mine.a[v];
    for (u32 v = 0; v < 2 * packed; ++v) b[lane / 4][k_of(v / packed, v)] = mine.b[v];
  }
  for (u32 lane = 0; lane < WARP; ++lane) {
    for (u32 v = 0; v < 4; ++v) {
      double& sum = static_cast<Fragments*>(offers[lane])->d[v];
      for (u32 k = 0; k < 8 * packed; ++k) sum += a[row_of(lane, v)][k] * b[column_of(lane, v)][k];
    }
  }
}

struct MatrixLine {
  unsigned short elements[8];
  u32* to;
};

// Lane 4g + q gets elements 2q and 2q + 1 of each matrix's row g, or of its column g.
template <bool TRANSPOSED> void deal_matrices(void* const* offers) {
  auto element = [=](u32 matrix, u32 row, u32 column) -> u32 {
    if (TRANSPOSED) std::swap(row, column);
    return static_cast<MatrixLine*>(offers[8 * matrix + row])->elements[column];
  };
  for (u32 lane = 0; lane < WARP; ++lane)
    for (u32 matrix = 0; matrix < 4; ++matrix)
      static_cast<MatrixLine*>(offers[lane])->to[matrix] =
          element(matrix, lane / 4, lane % 4 * 2) | element(matrix, lane / 4, lane % 4 * 2 + 1) << 16;
}

struct StoredLine {
  unsigned short* elements;
  const u32* from;
};

// Lane 4g + q gives elements 2q and 2q + 1 of each matrix's column g.
void collect_matrices(void* const* offers) {
  for (u32 lane = 0; lane < WARP; ++lane)
    for (u32 matrix = 0; matrix < 4; ++matrix)
      for (u32 v = 0; v < 2; ++v)
        static_cast<StoredLine*>(offers[8 * matrix + lane % 4 * 2 + v])->elements[lane / 4] =
            static_cast<StoredLine*>(offers[lane])->from[matrix] >> 16 * v;
}

}  // namespace

void mma_f64(double* d, const double* a, const double* b) {
  Fragments mine{1, {d[0], d[1], d[2], d[3]}, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}};
  as_warp("mma in f64", &mine, multiply_fragments);
  memcpy(d, mine.d, sizeof mine.d);
}

void mma(Format format, float* d, const void* a, const void* b) {
  Fragments mine{4 / size_of(format), {d[0], d[1], d[2], d[3]}};
  for (u32 v = 0; v < 4 * mine.per_register; ++v) mine.a[v] = element_at(a, v, format);
  for (u32 v = 0; v < 2 * mine.per_register; ++v) mine.b[v] = element_at(b, v, format);
  as_warp("mma", &mine, multiply_fragments);
  for (u32 v = 0; v < 4; ++v) d[v] = truncated(mine.d[v], format);
}

void load_matrices(u32* to, const void* line, bool transposed) {
  expect_aligned(line, WORD, "ldmatrix line");
  MatrixLine mine{{}, to};
  memcpy(mine.elements, shared_bytes(*self->block, address_in_block(line), WORD), WORD);
  if (transposed) as_warp("ldmatrix.trans", &mine, deal_matrices<true>);
  else as_warp("ldmatrix", &mine, deal_matrices<false>);
}

void store_transposed_matrices(void* line, const u32* from) {
  expect_aligned(line, WORD, "stmatrix line");
  StoredLine mine{reinterpret_cast<unsigned short*>(shared_bytes(*self->block, address_in_block(line), WORD)), from};
  as_warp("stmatrix.trans", &mine, collect_matrices);
}

}  // namespace machine
