// wgmma. It reads shared memory and writes its sums only when its warp waits for it.
#include "tensor_cores.h"

namespace machine {
namespace {

constexpr u32 MAX_COLUMNS = 256;

// A matrix in shared memory, as a descriptor names it.
struct Matrix {
  u32 start, leading, stride, width, element;
  bool k_major;
  Format format;

  explicit Matrix(WgmmaOperand operand)
      : element(size_of(operand.format)), k_major(operand.k_major), format(operand.format) {
    constexpr u32 WIDTHS[] = {WORD, 128, 64, 32};
    u64 descriptor = operand.descriptor;
    if (descriptor & ~0xc000'3fff'3fff'3fffull)
      fail("wgmma descriptor %#llx has a base offset or stray bits", descriptor);
    if (!k_major && element != 2) fail("only 16-bit operands of wgmma can be MN-major");
    auto field = [=](int first_bit) { return u32(descriptor >> first_bit & 0x3fff) << 4; };
    start = field(0), leading = field(16), stride = field(32), width = WIDTHS[descriptor >> 62];
  }

  u32 offset(u32 mn, u32 k) const {
    u32 run = width / element;
    if (k_major && width == WORD) return mn % 8 * WORD + mn / 8 * stride + k % run * element + k / run * leading;
    if (k_major) return mn % 8 * width + mn / 8 * stride + k * element;
    if (width == WORD) return mn % run * element + mn / run * stride + k % 8 * WORD + k / 8 * leading;
    return mn % run * element + mn / run * leading + k % 8 * width + k / 8 * stride;
  }

  // Every layout keeps the elements of a word together.
  void read(u32 first, u32 count, double (*to)[MAX_COLUMNS]) const {
    u32 per_word = WORD / element;
    for (u32 k = 0; k < DEPTH_BYTES / element; k += k_major ? per_word : 1) {
      for (u32 mn = 0; mn < count; mn += k_major ? 1 : per_word) {
        const char* word = shared_bytes(*self->block, swizzled(start + offset(first + mn, k), width), WORD);
        for (u32 i = 0; i < per_word; ++i) (k_major ? to[k + i][mn] : to[k][mn + i]) = element_at(word, i, format);
      }
    }
  }
};

void add_to_sum(const Wgmma& product, u32 value, double term) {
  if (product.a.format == Format::s8 || product.a.format == Format::u8) {
    u32& sum = static_cast<u32*>(product.sums)[value];  // without .satfinite it wraps
    sum = (product.add ? sum : 0) + int(term);
  } else {
    float& sum = static_cast<float*>(product.sums)[value];
    sum = truncated((product.add ? sum : 0) + term, product.a.format);
  }
}

// The warp's 16 rows of one product.
void carry_out(void* const* lanes, u32 which) {
  static double a[DEPTH_BYTES][MAX_COLUMNS], b[DEPTH_BYTES][MAX_COLUMNS], d[WARP_ROWS][MAX_COLUMNS];
  const Wgmma product = self->products[which];
  Matrix(product.a).read(self->index / WARP % 4 * WARP_ROWS, WARP_ROWS, a);
  Matrix(product.b).read(0, product.columns, b);
  for (u32 m = 0; m < WARP_ROWS; ++m) {
    memset(d[m], 0, product.columns * sizeof(double));
    for (u32 k = 0; k < DEPTH_BYTES / size_of(product.a.format); ++k)
      for (u32 n = 0; n < product.columns; ++n) d[m][n] += a[k][m] * b[k][n];
  }

  for (u32 lane = 0; lane < WARP; ++lane) {
    const Wgmma& mine = static_cast<Thread*>(lanes[lane])->products[which];
    if (mine.a.descriptor != product.a.descriptor || mine.b.descriptor != product.b.descriptor ||
        mine.add != product.add || mine.columns != product.columns)
      fail("the lanes of a warp issue different wgmma");
    for (u32 v = 0; v < product.columns / 2; ++v) add_to_sum(mine, v, d[row_of(lane, v)][column_of(lane, v)]);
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
