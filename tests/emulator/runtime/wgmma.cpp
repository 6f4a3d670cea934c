// wgmma. It reads shared memory and registers, and writes its sums only when its warp waits for it.
#include "tensor_cores.h"

namespace machine {
namespace {

constexpr u32 MAX_COLUMNS = 256, BLOCK_COLUMNS = 8;
using Line = double[MAX_COLUMNS + BLOCK_COLUMNS];  // the padding keeps a column's elements in different cache sets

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
  [[gnu::always_inline]] void read_as(Format known, u32 first, u32 count, Line* to) const {
    const u32 per_word = WORD / size_of(known);
    for (u32 k = 0; k < DEPTH_BYTES / element; k += k_major ? per_word : 1) {
      for (u32 mn = 0; mn < count; mn += k_major ? 1 : per_word) {
        const char* word = shared_bytes(*self->block, swizzled(start + offset(first + mn, k), width), WORD);
        for (u32 i = 0; i < per_word; ++i) (k_major ? to[k + i][mn] : to[k][mn + i]) = element_at(word, i, known);
      }
    }
  }

  // The commonest format gets a loop of its own, with no choice to make for each element.
  void read(u32 first, u32 count, Line* to) const {
    if (format == Format::bf16) read_as(Format::bf16, first, count, to);
    else read_as(format, first, count, to);
  }
};

// One row of the product, a block of columns at a time so that the sums stay in registers.
void multiply_row(u32 m, const Line* a, const Line* b, u32 depth, u32 columns, Line& d) {
  using Pair [[gnu::vector_size(16), gnu::aligned(8)]] = double;
  for (u32 n = 0; n < columns; n += BLOCK_COLUMNS) {
    Pair sums[BLOCK_COLUMNS / 2] = {};
    for (u32 k = 0; k < depth; ++k)
      for (u32 i = 0; i < BLOCK_COLUMNS / 2; ++i) sums[i] += a[k][m] * reinterpret_cast<const Pair*>(b[k] + n)[i];
    memcpy(d + n, sums, sizeof sums);
  }
}

void add_to_sums(const Wgmma product, u32 lane, const Line* d) {
  bool is_integer = product.a.format == Format::s8 || product.a.format == Format::u8;
  for (u32 block = 0; block < product.columns / BLOCK_COLUMNS; ++block) {
    for (u32 v = 0; v < 4; ++v) {
      double term = d[row_of(lane, v)][BLOCK_COLUMNS * block + column_of(lane, v)];
      if (is_integer) {
        u32& sum = static_cast<u32*>(product.sums)[4 * block + v];  // without .satfinite it wraps
        sum = (product.add ? sum : 0) + int(term);
      } else {
        float& sum = static_cast<float*>(product.sums)[4 * block + v];
        sum = truncated((product.add ? sum : 0) + term, product.a.format);
      }
    }
  }
}

// The warp's 16 rows of one product.
void carry_out(void* const* lanes, u32 which) {
  static Line a[DEPTH_BYTES], b[DEPTH_BYTES], d[WARP_ROWS];
  const Wgmma product = self->products[which];
  if (!product.fragment) Matrix(product.a).read(self->index / WARP % 4 * WARP_ROWS, WARP_ROWS, a);
  for (u32 lane = 0; lane < WARP && product.fragment; ++lane) {
    const u32* fragment = static_cast<Thread*>(lanes[lane])->products[which].fragment;
    for (u32 v = 0; v < 8; ++v) a[column_of(lane, v)][row_of(lane, v)] = element_at(fragment, v, product.a.format);
  }
  Matrix(product.b).read(0, product.columns, b);
  for (u32 m = 0; m < WARP_ROWS; ++m)
    multiply_row(m, a, b, DEPTH_BYTES / size_of(product.a.format), product.columns, d[m]);

  for (u32 lane = 0; lane < WARP; ++lane) {
    const Wgmma& mine = static_cast<Thread*>(lanes[lane])->products[which];
    if (mine.a.descriptor != product.a.descriptor || mine.b.descriptor != product.b.descriptor ||
        mine.add != product.add || mine.columns != product.columns)
      fail("the lanes of a warp issue different wgmma");
    add_to_sums(mine, lane, d);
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
