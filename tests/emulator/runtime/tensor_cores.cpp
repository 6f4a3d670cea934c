// mma.sync and wgmma. A wgmma reads shared memory and writes its sums only when its warp waits for it.
#include <cstring>

#include "cluster.h"

namespace machine {
namespace {

constexpr u32 DEPTH = 16, WARP_ROWS = 16, MAX_COLUMNS = 256, ELEMENT = 2;

// Where a lane's values lie in a block of sums, 16 rows by 8 columns.
u32 row_of(u32 lane, u32 value) { return lane / 4 + 8 * (value / 2 % 2); }
u32 column_of(u32 lane, u32 value) { return 8 * (value / 4) + 2 * (lane % 4) + value % 2; }

struct Fragments {
  double* d;
  const double *a, *b;
};

void multiply_fragments(void* const* offers) {
  double a[16][8], b[8][8];
  for (u32 lane = 0; lane < WARP; ++lane) {
    const auto& mine = *static_cast<Fragments*>(offers[lane]);
    for (u32 v = 0; v < 4; ++v) a[lane / 4 + 8 * (v % 2)][lane % 4 + 4 * (v / 2)] = mine.a[v];
    for (u32 v = 0; v < 2; ++v) b[lane / 4][lane % 4 + 4 * v] = mine.b[v];
  }
  for (u32 lane = 0; lane < WARP; ++lane) {
    for (u32 v = 0; v < 4; ++v) {
      double& sum = static_cast<Fragments*>(offers[lane])->d[v];
      for (u32 k = 0; k < 8; ++k) sum += a[row_of(lane, v)][k] * b[column_of(lane, v)][k];
    }
  }
}

// A matrix in shared memory, as a descriptor names it.
struct Matrix {
  u32 start, leading, stride, width;
  bool k_major;
  Half type;

  Matrix(u64 descriptor, bool k_major, Half type) : k_major(k_major), type(type) {
    constexpr u32 WIDTHS[] = {WORD, 128, 64, 32};
    if (descriptor & ~0xc000'3fff'3fff'3fffull)
      fail("wgmma descriptor %#llx has a base offset or stray bits", descriptor);
    auto field = [=](int first_bit) { return u32(descriptor >> first_bit & 0x3fff) << 4; };
    start = field(0), leading = field(16), stride = field(32), width = WIDTHS[descriptor >> 62];
  }

  u32 offset(u32 mn, u32 k) const {
    u32 run = width / ELEMENT;
    if (k_major && width == WORD) return mn % 8 * WORD + mn / 8 * stride + k % run * ELEMENT + k / run * leading;
    if (k_major) return mn % 8 * width + mn / 8 * stride + k * ELEMENT;
    if (width == WORD) return mn % run * ELEMENT + mn / run * stride + k % 8 * WORD + k / 8 * leading;
    return mn % run * ELEMENT + mn / run * leading + k % 8 * width + k / 8 * stride;
  }

  // Every layout keeps the 8 elements of a word together.
  void read(u32 first, u32 count, float (*to)[MAX_COLUMNS]) const {
    for (u32 k = 0; k < DEPTH; k += k_major ? 8 : 1) {
      for (u32 mn = 0; mn < count; mn += k_major ? 1 : 8) {
        unsigned short word[8];
        memcpy(word, shared_bytes(*self->block, swizzled(start + offset(first + mn, k), width), WORD), WORD);
        for (u32 i = 0; i < 8; ++i) (k_major ? to[k + i][mn] : to[k][mn + i]) = widen(type, word[i]);
      }
    }
  }
};

// The warp's 16 rows of one product.
void carry_out(void* const* lanes, u32 which) {
  static float a[DEPTH][MAX_COLUMNS], b[DEPTH][MAX_COLUMNS], d[WARP_ROWS][MAX_COLUMNS];
  const Wgmma product = self->products[which];
  Matrix(product.a, product.a_k_major, product.type).read(self->index / WARP % 4 * WARP_ROWS, WARP_ROWS, a);
  Matrix(product.b, product.b_k_major, product.type).read(0, product.columns, b);
  memset(d, 0, sizeof d);
  for (u32 m = 0; m < WARP_ROWS; ++m)
    for (u32 k = 0; k < DEPTH; ++k)
      for (u32 n = 0; n < product.columns; ++n) d[m][n] += a[k][m] * b[k][n];

  for (u32 lane = 0; lane < WARP; ++lane) {
    const Wgmma& mine = static_cast<Thread*>(lanes[lane])->products[which];
    if (mine.a != product.a || mine.b != product.b || mine.add != product.add || mine.columns != product.columns)
      fail("the lanes of a warp issue different wgmma");
    for (u32 v = 0; v < product.columns / 2; ++v)
      mine.sums[v] = (product.add ? mine.sums[v] : 0) + d[row_of(lane, v)][column_of(lane, v)];
  }
}

void retire_oldest_group(void* const* lanes) {
  for (u32 lane = 0; lane < WARP; ++lane)
    if (static_cast<Thread*>(lanes[lane])->group_sizes != self->group_sizes)
      fail("the lanes of a warp commit different wgmma groups");
  u32 size = self->group_sizes.front();
  for (u32 which = 0; which < size; ++which) carry_out(lanes, which);
  for (u32 lane = 0; lane < WARP; ++lane) {
    Thread& thread = *static_cast<Thread*>(lanes[lane]);
    thread.products.erase(thread.products.begin(), thread.products.begin() + size);
    thread.group_sizes.erase(thread.group_sizes.begin());
  }
}

}  // namespace

void mma_m16n8k8(double* d, const double* a, const double* b) {
  Fragments mine{d, a, b};
  as_warp("mma", &mine, multiply_fragments);
}

void wgmma_fence() { self->fenced = true; }

void wgmma(const Wgmma& product) {
  if (!self->fenced) fail("a wgmma comes before wgmma_fence");
  self->products.push_back(product);
  ++self->uncommitted;
}

void wgmma_commit() {
  self->group_sizes.push_back(self->uncommitted);
  self->uncommitted = 0;
}

void wgmma_wait(u32 pending_groups) {
  while (self->group_sizes.size() > pending_groups) as_warp("wgmma_wait", self, retire_oldest_group);
  if (self->products.empty()) self->fenced = false;  // the thread may now touch its sums
}

}  // namespace machine
