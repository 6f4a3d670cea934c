// f16 and bf16, converted as the GPU's cvt instructions do it.
#include <bit>
#include <cmath>

#include "machine.h"

namespace machine {

float widen(Half type, unsigned short bits) {
  if (type == Half::bf16) return std::bit_cast<float>(u32(bits) << 16);
  // In a float's fields a finite f16 is 2^112 too small, subnormals included.
  u32 sign = u32(bits & 0x8000) << 16, magnitude = u32(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | magnitude);
  return std::bit_cast<float>(sign | magnitude) * 0x1p112f;
}

unsigned short narrow(Half type, float value) {
  if (std::isnan(value)) return 0x7fff;
  int fraction_bits = type == Half::f16 ? 10 : 7, least_exponent = type == Half::f16 ? -14 : -126;
  u32 sign = std::signbit(value) << 15, infinity = 0x7fff >> fraction_bits << fraction_bits;
  if (std::isinf(value)) return sign | infinity;
  int exponent = value ? std::ilogb(value) : least_exponent;
  if (exponent < least_exponent) exponent = least_exponent;
  // The leading one of a normal number, and a carry out of the fraction, both add to the exponent field.
  u32 last_places = std::nearbyint(std::ldexp(std::fabs(double(value)), fraction_bits - exponent));
  u32 magnitude = ((exponent - least_exponent) << fraction_bits) + last_places;
  return sign | (magnitude < infinity ? magnitude : infinity);
}

}  // namespace machine
