// A ring of buffers in shared memory, handed from writers to readers and back by two mbarriers each.
#pragma once
#include "ptx.cuh"

namespace einfold {

struct RingPlace { u32 buffers, buffer_bytes, data_at, barriers_at; };

// One thread's way round the ring.
struct Ring {
  const RingPlace& place;
  u32 index = 0, lap = 0;

  DEVICE explicit Ring(const RingPlace& place) : place(place) {}

  DEVICE char* data() const { return ptx::shared_memory() + place.data_at + index * place.buffer_bytes; }
  DEVICE u64* full() const { return reinterpret_cast<u64*>(ptx::shared_memory() + place.barriers_at) + 2 * index; }
  DEVICE u64* empty() const { return full() + 1; }

  DEVICE void wait_until_full() const { ptx::wait(full(), lap); }
  DEVICE void wait_until_empty() const { ptx::wait(empty(), lap ^ 1); }  // passes at once on the first lap

  DEVICE void advance() {
    if (++index == place.buffers) index = 0, lap ^= 1;
  }

  DEVICE void init(u32 arrivals_to_fill, u32 arrivals_to_empty) {
#pragma unroll 1
    for (; !lap; advance()) {
      ptx::barrier_init(full(), arrivals_to_fill);
      ptx::barrier_init(empty(), arrivals_to_empty);
    }
  }
};

// One arrival for the whole warp.
DEVICE void arrive_as_warp(u64* barrier) {
  ptx::sync_warp();
  if (ptx::thread_index() % WARP == 0) ptx::arrive(barrier);
}

}  // namespace einfold
