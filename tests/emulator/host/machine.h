// The emulated GPU, as one of its threads sees it. It includes nothing, so that a kernel compiles quickly.
#pragma once

namespace machine {

using u32 = unsigned;
using u64 = unsigned long long;

// Ends the launch. Python raises the message.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// Returns once no other thread can run. A loop that spins on memory calls it.
void poll();

// threads.cpp
u32 thread_index();
u32 block_index();
u32 block_count();
u32 block_size();
u32 cluster_size();
void expect_uniform(u32 value);
u32 from_lane(u32 value, u32 lane);
void sync_warp();
void sync_block();
void sync_team(u32 id, u32 threads);
bool any_in_team(u32 id, u32 threads, bool yes);
void sync_cluster();

// memory.cpp
char* shared_memory();
u32 shared_address(const void* pointer);
void* in_block(const void* pointer, u32 bytes, u32 rank);
void expect_aligned(const void* pointer, u64 bytes, const char* what);

// mbarriers.cpp
void barrier_init(u64* barrier, u32 arrivals);
void arrive(u64* barrier, u32 expected_bytes);
void arrive_in_block(u64* barrier, u32 rank);
void wait(u64* barrier, u32 parity);

// copies.cpp
void copy_async(void* to, const void* from, u32 bytes, bool valid);
void arrive_after_copies(u64* barrier);
void commit_copies();
void wait_for_copies(u32 pending_groups);
void copy_box(void* to, const void* map, const int* at, u64* barrier);
void multicast_box(void* to, const void* map, const int* at, u64* barrier, u32 rank_mask);

// formats.cpp
enum class Format { f16, bf16, tf32, e4m3, e5m2, s8, u8 };
u32 size_of(Format format);
float widen(Format format, u32 bits);
unsigned short narrow(Format half, float value);

// warp_products.cpp
void mma_f64(double* d, const double* a, const double* b);
void mma(Format format, float* d, const void* a, const void* b);  // over 32 bytes of K
void load_matrices(u32* to, const void* line, bool transposed);
void store_transposed_matrices(void* line, const u32* from);

// wgmma.cpp
struct WgmmaOperand {
  u64 descriptor;
  Format format;
  bool k_major;
};
struct Wgmma {
  void* sums;  // i32 for integer operands, otherwise f32
  u32 columns;
  WgmmaOperand a, b;
  bool add;
  const u32* fragment = nullptr;  // of A, in place of its descriptor
};
void wgmma_fence();
void wgmma(const Wgmma& product);
void wgmma_commit();
void wgmma_wait(u32 pending_groups);

}  // namespace machine
