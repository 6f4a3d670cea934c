// What mma.sync and wgmma have in common.
#pragma once
#include <bit>
#include <cstring>

#include "cluster.h"

namespace machine {

constexpr u32 DEPTH_BYTES = 32, WARP_ROWS = 16;

// Where a lane's values lie in a row of blocks of sums, each 16 rows by 8 columns.
inline u32 row_of(u32 lane, u32 value) { return lane / 4 + 8 * (value / 2 % 2); }
inline u32 column_of(u32 lane, u32 value) { return 8 * (value / 4) + 2 * (lane % 4) + value % 2; }

inline float element_at(const void* elements, u32 index, Format format) {
  const auto* bytes = static_cast<const unsigned char*>(elements) + index * size_of(format);
  u32 bits = 0;
  for (u32 byte = 0; byte < size_of(format); ++byte) bits |= u32(bytes[byte]) << 8 * byte;
  return widen(format, bits);
}

// Tensor cores cut a sum off where they might round it, and wgmma keeps only some 14 bits for fp8. NVIDIA does not
// specify how. Here it happens once for each instruction, which is the least error that the hardware could make.
inline float truncated(double sum, Format format) {
  int fraction_bits = format == Format::e4m3 || format == Format::e5m2 ? 13 : 23;
  return std::bit_cast<double>(std::bit_cast<u64>(sum) & ~0ull << (52 - fraction_bits));
}

}  // namespace machine
