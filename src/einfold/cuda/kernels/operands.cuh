// The part of a kernel's parameters that changes from call to call, and the formula for an element of D.
#pragma once
#include "numbers.cuh"

namespace einfold {

enum Role { A, B, C, D };

struct Operands {
  char* address[4];
  u64 alpha[2], beta[2];  // the bits of a Scalar
};

template <class Scalar_, class ElementC_, class ElementD_> struct Output {
  using Scalar = Scalar_;
  using ElementC = ElementC_;
  using ElementD = ElementD_;
  static constexpr bool READS_C = present<ElementC>;

  Scalar alpha, beta;
  bool conjugate_c;

  DEVICE Output(const Operands& operands, bool conjugate_c) : conjugate_c(conjugate_c) {
    memcpy(&alpha, operands.alpha, sizeof(Scalar));
    memcpy(&beta, operands.beta, sizeof(Scalar));
  }

  template <class Sum> DEVICE Scalar scaled(Sum sum) const { return scale(alpha, convert<Scalar>(sum)); }

  template <class Sum> DEVICE ElementD finish(Sum sum, const char* c) const {
    if constexpr (READS_C) {
      Scalar source = conjugate_if(conjugate_c, convert<Scalar>(*reinterpret_cast<const ElementC*>(c)));
      return convert<ElementD>(plus(scaled(sum), scale(beta, source)));
    } else {
      return convert<ElementD>(scaled(sum));
    }
  }
};

}  // namespace einfold
