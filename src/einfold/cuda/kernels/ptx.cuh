// Every line of inline PTX and every CUDA built-in. The tests swap this header for a host version.
#pragma once
#include "base.cuh"

namespace einfold::ptx {

// Threads. Grids and blocks have one dimension.

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }

// A value that all lanes of the warp share. Telling the compiler so lets it use uniform registers.
DEVICE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

DEVICE i32 from_lane(i32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }

DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }
template <int ID, int THREADS> DEVICE void sync_team() { asm volatile("bar.sync %0, %1;" ::"n"(ID), "n"(THREADS) : "memory"); }
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

template <int N> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }

// Lets the stream's next kernel start its set-up, then waits for the results of the one before.
DEVICE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// Shared memory

DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared_memory[];
  return dynamic_shared_memory;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The same pointer, kept in a register by a whole warp. ptxas would otherwise ask the hardware again at each use.
DEVICE char* held(char* shared) { return static_cast<char*>(__cvta_shared_to_generic(uniform(shared_address(shared)))); }

// Orders ordinary accesses to shared memory before those of wgmma and TMA.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// mbarriers

DEVICE void barrier_init(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives at the barrier that lies at the same place in block `rank` of the cluster.
DEVICE void arrive_in_block(u64* barrier, u32 rank) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
               "mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
               ::"r"(shared_address(barrier)), "r"(rank) : "memory");
}

DEVICE void arrive_expecting(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Arrives once this thread's earlier `copy_async` calls have landed.
DEVICE void arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Waits until the phase of this parity is over.
DEVICE void wait(u64* barrier, u32 parity) {
  asm volatile("{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra AGAIN; }"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Copies from global to shared memory

// Copies 4, 8 or 16 aligned bytes. When not `valid` it reads nothing and writes zeros.
template <int BYTES> DEVICE void copy_async(void* to, const void* from, bool valid) {
  if constexpr (BYTES == 16)
    asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }"
                 ::"r"(shared_address(to)), "l"(from), "r"(u32(valid)) : "memory");
  else
    asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, skip; }"
                 ::"r"(shared_address(to)), "l"(from), "r"(u32(valid)), "n"(BYTES) : "memory");
}

DEVICE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// Copies one box of a five-dimensional map, and counts its bytes on the barrier.
DEVICE void copy_box(void* to, const TensorMap* map, const i32 (&at)[5], u64* barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
               ::"r"(shared_address(to)), "l"(map), "r"(shared_address(barrier)),
                 "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]) : "memory");
}

// The same, into both blocks of a cluster of two.
DEVICE void copy_box_to_pair(void* to, const TensorMap* map, const i32 (&at)[5], u64* barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;"
               ::"r"(shared_address(to)), "l"(map), "r"(shared_address(barrier)),
                 "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "h"(u16(3)) : "memory");
}

// Writes a raw word to global memory if `valid`, with one instruction and no branch.
#define STORE_IF(INSTRUCTION, ...)                                                       \
  asm volatile("{ .reg .pred valid; setp.ne.u32 valid, %1, 0; @valid " INSTRUCTION "; }" \
               ::"l"(to), "r"(u32(valid)), __VA_ARGS__ : "memory")
template <class T> DEVICE void store_global(char* to, T word, bool valid) {
  if constexpr (sizeof(T) == 16)
    STORE_IF("st.global.v4.b32 [%0], {%2, %3, %4, %5}", "r"(word.at[0]), "r"(word.at[1]), "r"(word.at[2]), "r"(word.at[3]));
  else if constexpr (sizeof(T) == 8) STORE_IF("st.global.v2.b32 [%0], {%2, %3}", "r"(word.at[0]), "r"(word.at[1]));
  else if constexpr (sizeof(T) == 4) STORE_IF("st.global.b32 [%0], %2", "r"(word.at[0]));
  else if constexpr (sizeof(T) == 2) STORE_IF("st.global.b16 [%0], %2", "h"(word));
  else STORE_IF("st.global.b8 [%0], %2", "h"(u16(word)));
}

// Numbers

DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }

DEVICE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Rounds two floats to nearest even, as f16 or bf16.
template <class T> DEVICE Word<T, 2> round_pair(float first, float second) {
  u32 pair;
  if constexpr (same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return bit_cast<Word<T, 2>>(pair);
}

// Tensor cores

// One warp's m16n8k8 product in f64.
DEVICE void mma(double& d0, double& d1, double& d2, double& d3, const double (&a)[4], const double (&b)[2]) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+d"(d0), "+d"(d1), "+d"(d2), "+d"(d3)
               : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of a sum across the wait for the wgmma that writes it.
DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// wgmma names each of its N / 2 sums, so each N needs its own text. Operands 0 to 2 are a, b and add.
#define SUMS(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define REGISTERS_8 "%3,%4,%5,%6"
#define REGISTERS_16 REGISTERS_8 ",%7,%8,%9,%10"
#define REGISTERS_24 REGISTERS_16 ",%11,%12,%13,%14"
#define REGISTERS_32 REGISTERS_24 ",%15,%16,%17,%18"
#define REGISTERS_48 REGISTERS_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define REGISTERS_64 REGISTERS_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define REGISTERS_96 REGISTERS_64 ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50"
#define REGISTERS_128 REGISTERS_96 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define REGISTERS_160 REGISTERS_128 ",%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82"
#define REGISTERS_192 REGISTERS_160 ",%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98"
#define REGISTERS_224 REGISTERS_192 ",%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114"
#define REGISTERS_256 REGISTERS_224 ",%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130"
#define SUMS_8 SUMS(0)
#define SUMS_16 SUMS_8, SUMS(1)
#define SUMS_24 SUMS_16, SUMS(2)
#define SUMS_32 SUMS_24, SUMS(3)
#define SUMS_48 SUMS_32, SUMS(4), SUMS(5)
#define SUMS_64 SUMS_48, SUMS(6), SUMS(7)
#define SUMS_96 SUMS_64, SUMS(8), SUMS(9), SUMS(10), SUMS(11)
#define SUMS_128 SUMS_96, SUMS(12), SUMS(13), SUMS(14), SUMS(15)
#define SUMS_160 SUMS_128, SUMS(16), SUMS(17), SUMS(18), SUMS(19)
#define SUMS_192 SUMS_160, SUMS(20), SUMS(21), SUMS(22), SUMS(23)
#define SUMS_224 SUMS_192, SUMS(24), SUMS(25), SUMS(26), SUMS(27)
#define SUMS_256 SUMS_224, SUMS(28), SUMS(29), SUMS(30), SUMS(31)
#define WGMMA(N, TYPE, TRANSPOSES)                                                             \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, %2, 0;"                                     \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                 \
               " {" REGISTERS_##N "}, %0, %1, add, 1, 1, " TRANSPOSES "; }"                    \
               : "+l"(a), "+l"(b), "+r"(add), SUMS_##N : "n"(int(!A_K_MAJOR)), "n"(int(!B_K_MAJOR)))
#define WGMMA_OF_WIDTH(N, TRANSPOSES)                                                          \
  template <class T, bool A_K_MAJOR, bool B_K_MAJOR>                                           \
  DEVICE void wgmma(float (&d)[N / 8][4], u64 a, u64 b, u32 add) {                             \
    if constexpr (same<T, f16>) WGMMA(N, "f16", TRANSPOSES);                                   \
    else WGMMA(N, "bf16", TRANSPOSES);                                                         \
  }

// One warpgroup's m64nNk16 product of the matrices that descriptors `a` and `b` name. It overwrites d unless `add`.
WGMMA_OF_WIDTH(8, "%7, %8")
WGMMA_OF_WIDTH(16, "%11, %12")
WGMMA_OF_WIDTH(24, "%15, %16")
WGMMA_OF_WIDTH(32, "%19, %20")
WGMMA_OF_WIDTH(48, "%27, %28")
WGMMA_OF_WIDTH(64, "%35, %36")
WGMMA_OF_WIDTH(96, "%51, %52")
WGMMA_OF_WIDTH(128, "%67, %68")
WGMMA_OF_WIDTH(160, "%83, %84")
WGMMA_OF_WIDTH(192, "%99, %100")
WGMMA_OF_WIDTH(224, "%115, %116")
WGMMA_OF_WIDTH(256, "%131, %132")

}  // namespace einfold::ptx
