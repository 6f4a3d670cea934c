// The host's version of kernels/ptx.cuh: the same functions in the same order, on the emulated machine.
#pragma once
#include "base.cuh"
#include "machine.h"

namespace einfold::ptx {

// Threads

DEVICE u32 thread_index() { return machine::thread_index(); }
DEVICE u32 thread_index_again() { return thread_index(); }
DEVICE u32 block_index() { return machine::block_index(); }
DEVICE u32 block_count() { return machine::block_count(); }
DEVICE u32 block_size() { return machine::block_size(); }

DEVICE u32 uniform(u32 value) {
  machine::expect_uniform(value);
  return value;
}

DEVICE i32 from_lane(i32 value, u32 lane) { return machine::from_lane(value, lane); }

DEVICE u32 warp_index() { return uniform(thread_index() / WARP); }
DEVICE u32 warpgroup_index() { return uniform(thread_index() / WARPGROUP); }
// The last lane, so that code which takes it for the first shows.
DEVICE bool elect_one() { return from_lane(thread_index(), WARP - 1) == i32(thread_index()); }

DEVICE void sync_warp() { machine::sync_warp(); }
DEVICE void keep_order() {}
DEVICE void sync_block() { machine::sync_block(); }
DEVICE void sync_roles() { machine::sync_block(); }
template <int ID, int THREADS> DEVICE void sync_team() { machine::sync_team(ID, THREADS); }
template <int ID, int THREADS> DEVICE void sync_scattered_team() { machine::sync_team(ID, THREADS); }
template <int ID, int THREADS> DEVICE bool any_in_team(bool yes) { return machine::any_in_team(ID, THREADS, yes); }
DEVICE void sync_cluster() { machine::sync_cluster(); }

template <int N> DEVICE void shrink_registers() { static_assert(N % 8 == 0 && N >= 24 && N <= 256); }
template <int N> DEVICE void grow_registers() { static_assert(N % 8 == 0 && N >= 24 && N <= 256); }

DEVICE void follow_previous_kernel() {}  // launches never overlap here

// Shared memory

DEVICE char* shared_memory() { return machine::shared_memory(); }
DEVICE u32 shared_address(const void* pointer) { return machine::shared_address(pointer); }
DEVICE char* held(char* shared) { return shared + uniform(0); }
DEVICE char* pinned(char* shared) { return shared; }
template <class T> DEVICE const T* pinned_global(const T* global) { return global; }
DEVICE void flip_bits(u32* shared, u32 mask) { *shared ^= mask; }
DEVICE u32 from_first_block(const u32* shared) {
  sync_cluster();
  return *static_cast<u32*>(machine::in_block(shared, sizeof *shared, 0));
}
DEVICE void fence_async_proxy() {}

// Clusters

DEVICE u32 cluster_index() { return block_index() / machine::cluster_size(); }
DEVICE u32 cluster_count() { return block_count() / machine::cluster_size(); }
DEVICE u32 cluster_rank() { return block_index() % machine::cluster_size(); }
DEVICE u32 cluster_size() { return machine::cluster_size(); }
DEVICE void publish_to_cluster() { sync_cluster(); }

// That the block is running is checked here, and not where the pointer is used.
template <class T> DEVICE T* in_block(T* shared, u32 rank) {
  return static_cast<T*>(machine::in_block(shared, sizeof(T), rank));
}

// Counters in global memory

DEVICE u32 count_up(u32* counter) { return (*counter)++; }
DEVICE void count_up_unordered(u32* counter) { ++*counter; }
DEVICE u64 read_unordered(const u64* counters) { return machine::poll(), *counters; }
DEVICE u32 read_count(const u32* counter) { return *counter; }

// Clusters run one at a time here, as they might beside other work.
DEVICE void wait_for_count(const u32* counter, u32 count) {
  if (*counter != count) machine::fail("deadlock: the block waits for one that has not started");
}

// mbarriers

DEVICE void barrier_init(u64* barrier, u32 arrivals) { machine::barrier_init(barrier, arrivals); }
DEVICE void fence_barrier_init() {}
DEVICE void arrive(u64* barrier) { machine::arrive(barrier, 0); }
DEVICE void arrive_in_block(u64* barrier, u32 rank) { machine::arrive_in_block(barrier, rank); }
DEVICE void arrive_expecting(u64* barrier, u32 bytes) { machine::arrive(barrier, bytes); }
DEVICE void arrive_after_copies(u64* barrier) { machine::arrive_after_copies(barrier); }
DEVICE void wait(u64* barrier, u32 parity) { machine::wait(barrier, parity); }

// Copies from global to shared memory

template <int BYTES> DEVICE void copy_async(void* to, const void* from, bool valid) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  machine::copy_async(to, from, BYTES, valid);
}

DEVICE void commit_copies() { machine::commit_copies(); }
template <int PENDING> DEVICE void wait_for_copies() { machine::wait_for_copies(PENDING); }

DEVICE void prefetch(const void*) {}
DEVICE void prefetch_map(const TensorMap*) {}

DEVICE void copy_box(void* to, const TensorMap* map, const i32 (&at)[5], u64* barrier) {
  machine::copy_box(to, map, at, barrier);
}

DEVICE void copy_box_to_pair(void* to, const TensorMap* map, const i32 (&at)[5], u64* barrier) {
  machine::multicast_box(to, map, at, barrier, 0b11);
}

template <int BYTES> DEVICE void load_global(u32* to, const char* from, bool valid) {
  for (int i = 0; i < ceil_div(BYTES, 4); ++i) to[i] = 0;
  if (!valid) return;
  machine::expect_aligned(from, BYTES, "load from global memory");
  memcpy(to, from, BYTES);
}

template <bool SKIPS_L1 = false, class T> DEVICE void store_global(char* to, T word, bool valid) {
  if (!valid) return;
  machine::expect_aligned(to, sizeof(T), "store to global memory");
  memcpy(to, &word, sizeof(T));
}

// Numbers

using machine::Format;
template <class T>
constexpr Format FORMAT = same<T, f16>    ? Format::f16
                          : same<T, bf16> ? Format::bf16
                          : same<T, tf32> ? Format::tf32
                          : same<T, e4m3> ? Format::e4m3
                          : same<T, e5m2> ? Format::e5m2
                          : same<T, i8>   ? Format::s8
                                          : Format::u8;

DEVICE u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
DEVICE float widen(f16 x) { return machine::widen(FORMAT<f16>, x.bits); }

template <class T> DEVICE T exp(T x) { return __builtin_exp(x); }
template <class T> DEVICE T erfc(T x) { return __builtin_erfc(x); }
DEVICE float clamped_magnitude(float x, float most) { return __builtin_fminf(__builtin_fabsf(x), most); }
DEVICE float relu(float x) { return x < 0 ? 0 : x; }

DEVICE float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }  // .ftz
DEVICE float rough_exp2(float x) { return flushed(__builtin_exp2f(x)); }
DEVICE float rough_reciprocal(float x) { return flushed(1 / flushed(x)); }

// Ties go away from zero.
DEVICE tf32 round_to_tf32(float x) { return {x != x ? 0x7fffe000 : (bit_cast<u32>(x) + 0x1000) & ~0x1fffu}; }

template <class T> DEVICE Vector<T, 2> round_pair(float first, float second) {
  return {{{machine::narrow(FORMAT<T>, first)}, {machine::narrow(FORMAT<T>, second)}}};
}

DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) picked |= u32((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
}

template <class T> DEVICE u32 subtract_pairs(u32 a, u32 b) {
  auto of = [](u32 bits) { return machine::widen(FORMAT<T>, bits & 0xffff); };
  return bit_cast<u32>(round_pair<T>(of(a) - of(b), of(a >> 16) - of(b >> 16)));
}

DEVICE u32 widen_e4m3_pair(u16 pair) {
  auto low = machine::widen(Format::e4m3, pair & 0xff), high = machine::widen(Format::e4m3, pair >> 8);
  return bit_cast<u32>(round_pair<f16>(low, high));
}

// Tensor cores

DEVICE void mma(double& d0, double& d1, double& d2, double& d3, const double (&a)[4], const double (&b)[2]) {
  double d[4] = {d0, d1, d2, d3};
  machine::mma_f64(d, a, b);
  d0 = d[0], d1 = d[1], d2 = d[2], d3 = d[3];
}

DEVICE void mma(float& d0, float& d1, float& d2, float& d3, const tf32 (&a)[4], const tf32 (&b)[2]) {
  float d[4] = {d0, d1, d2, d3};
  machine::mma(Format::tf32, d, a, b);
  d0 = d[0], d1 = d[1], d2 = d[2], d3 = d[3];
}

template <class T> DEVICE void mma_of_halves(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  static_assert(same<T, f16> || same<T, bf16>);
  machine::mma(FORMAT<T>, d, a, b);
}

template <bool TRANSPOSED> DEVICE void load_matrices(u32 (&to)[4], const void* line) {
  machine::load_matrices(to, line, TRANSPOSED);
}

DEVICE void store_transposed_matrices(void* line, const u32 (&from)[4]) {
  machine::store_transposed_matrices(line, from);
}

DEVICE void wgmma_fence() { machine::wgmma_fence(); }
DEVICE void wgmma_commit() { machine::wgmma_commit(); }
template <int PENDING> DEVICE void wgmma_wait() { machine::wgmma_wait(PENDING); }
DEVICE void pin(float&) {}
DEVICE void pin(i32&) {}
DEVICE void pin(u32&) {}

template <class A, class B, bool A_K_MAJOR, bool B_K_MAJOR, class Accumulator, int BLOCKS>
DEVICE void wgmma(Accumulator (&d)[BLOCKS][4], u64 a, u64 b, u32 add) {
  constexpr bool INTEGER_A = same<A, i8> || same<A, u8>, INTEGER_B = same<B, i8> || same<B, u8>;
  static_assert(same<A, B> || (sizeof(A) == 1 && sizeof(B) == 1 && INTEGER_A == INTEGER_B), "these types do not mix");
  static_assert(same<Accumulator, Either<INTEGER_A, i32, float>>);
  static_assert(BLOCKS <= 32 && (!INTEGER_A || BLOCKS <= 4 || BLOCKS % 2 == 0), "there is no wgmma of this width");
  machine::wgmma({d, 8 * BLOCKS, {a, FORMAT<A>, A_K_MAJOR}, {b, FORMAT<B>, B_K_MAJOR}, add != 0});
}

template <class B, bool B_K_MAJOR, int BLOCKS>
DEVICE void wgmma_from_registers(float (&d)[BLOCKS][4], const u32 (&fragment)[4], u64 b, u32 add) {
  static_assert(sizeof(B) == 2 && BLOCKS <= 32);
  machine::wgmma({d, 8 * BLOCKS, {0, FORMAT<B>, true}, {b, FORMAT<B>, B_K_MAJOR}, add != 0, fragment});
}

}  // namespace einfold::ptx
