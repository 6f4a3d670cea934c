// A scale that varies from term to term, but not along M or N: the W of A diag(W) B. A stage holds its k-tile's values,
// and they multiply A as it leaves shared memory.
#pragma once
#include "mainloop.cuh"

namespace einfold {

// A WarpMainloop's `Scales`.
template <Role ROLE, class Element, int DEPTH> struct Diagonal {
  static constexpr int ARRIVALS = WARPGROUP;

  // The producer, beside two gathers.
  template <class Params> struct Loader {
    const Params& p;
    const Tensors& tensors;
    TermWindow<ROLE, DEPTH> terms;
    i64 offset = 0;

    DEVICE Loader(const Params& p, const Tensors& tensors, u32) : p(p), tensors(tensors) {}

    template <class Work> DEVICE void begin(const Work&, u32) { terms = {}; }

    template <class Work> DEVICE u32 seek(const Work& work, u32 k) {
      auto keep = [&](i64 of_term) { offset = of_term + work.template origin<ROLE>(tensors); };
      return terms.seek(work, tensors, k, ptx::thread_index_again(), keep);
    }

    DEVICE void load(char* stage, u64* full, u32 k) const {
      if (u32 term = ptx::thread_index_again() - terms.first_thread(k); term < DEPTH)
        ptx::copy_async<sizeof(Element)>(reinterpret_cast<Element*>(stage + p.row_scales_at) + term,
                                         tensors.operands.address[ROLE] + offset, exists(offset));
      ptx::arrive_after_copies(full);
    }
  };

  // Returns a function that multiplies an element of A by the value so many terms after `first`.
  template <class Params> DEVICE static auto from_term(const Params& p, const char* stage, u32 first) {
    auto values = reinterpret_cast<const Element*>(stage + p.row_scales_at) + first;
    return [=](auto x, int k) {
      using Real = decltype(x.re);
      return Complex<Real>{x.re * Real(values[k]), x.im * Real(values[k])};
    };
  }
};

}  // namespace einfold
