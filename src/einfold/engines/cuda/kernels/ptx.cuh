// Every line of inline PTX and every CUDA built-in. The tests swap this header for a host version.
#pragma once
#include "base.cuh"

namespace einfold::ptx {

// The wgmma family is for sm_90a alone. The rest must also compile for sm_80 and for GPUs after Hopper.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define ON_HOPPER(...) __VA_ARGS__
#else
#define ON_HOPPER(...)
#endif

// Threads. Grids and blocks have one dimension.

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }
DEVICE u32 block_size() { return blockDim.x; }

// Whatever is worked out from this stays where it is, and is not moved out of a loop to be kept in registers.
DEVICE u32 thread_index_again() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// A value that all lanes of the warp share. Telling the compiler so lets it use uniform registers.
DEVICE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

DEVICE i32 from_lane(i32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }

// A whole warp calls these three. The last says yes to one lane, the same each time, which need not be lane 0.
DEVICE u32 warp_index() { return uniform(thread_index() / WARP); }
DEVICE u32 warpgroup_index() { return uniform(thread_index() / WARPGROUP); }
DEVICE bool elect_one() {
#if __CUDA_ARCH__ >= 900
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
#else
  return thread_index() % WARP == 0;
#endif
}

DEVICE void sync_warp() { __syncwarp(); }
// ptxas moves no load or store across this, and it waits for no other lane.
DEVICE void keep_order() { __syncwarp(__activemask()); }
DEVICE void sync_block() { __syncthreads(); }
// For warps that come to it at different places in the code, which `__syncthreads` forbids.
DEVICE void sync_roles() { asm volatile("barrier.sync 0;" ::: "memory"); }
template <int ID, int THREADS> DEVICE void sync_team() {
  asm volatile("bar.sync %0, %1;" ::"n"(ID), "n"(THREADS) : "memory");
}
// For a team whose warps come to it at different places in the code.
template <int ID, int THREADS> DEVICE void sync_scattered_team() {
  asm volatile("barrier.sync %0, %1;" ::"n"(ID), "n"(THREADS) : "memory");
}
// As `sync_team`, and it also tells each thread whether any of them said yes.
template <int ID, int THREADS> DEVICE bool any_in_team(bool yes) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any) : "r"(u32(yes)), "n"(ID), "n"(THREADS) : "memory");
  return any;
}
// Orders no memory: compare `publish_to_cluster`.
DEVICE void sync_cluster() {
  ON_HOPPER(asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"));
}

template <int N> DEVICE void shrink_registers() {
  ON_HOPPER(asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)));
}
template <int N> DEVICE void grow_registers() {
  ON_HOPPER(asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)));
}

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
DEVICE char* held(char* shared) {
  return static_cast<char*>(__cvta_shared_to_generic(uniform(shared_address(shared))));
}

// The same pointer, as one value. The compiler would otherwise add its parts up again at each use.
DEVICE char* pinned(char* shared) {
  u32 address = shared_address(shared);
  asm("" : "+r"(address));
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

template <class T> DEVICE const T* pinned_global(const T* global) {
  asm("" : "+l"(global));
  return global;
}

// It does not wait for the word, as a load and a store would.
DEVICE void flip_bits(u32* shared, u32 mask) {
  asm volatile("red.relaxed.cta.shared.xor.b32 [%0], %1;" ::"r"(shared_address(shared)), "r"(mask) : "memory");
}

// The value at this place in the cluster's first block, once all of its threads have come here.
DEVICE u32 from_first_block(const u32* shared) {
  u32 value = 0;
  ON_HOPPER(asm volatile("{ .reg .b32 remote; barrier.cluster.arrive; barrier.cluster.wait;"
                         "mapa.shared::cluster.u32 remote, %1, 0; ld.shared::cluster.u32 %0, [remote]; }"
                         : "=r"(value) : "r"(shared_address(shared)) : "memory"));
  return value;
}

// Orders ordinary accesses to shared memory before those of wgmma and TMA.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Clusters. A kernel that calls any of these does not compile for sm_80.

#define SPECIAL_REGISTER(NAME, REGISTER)              \
  DEVICE u32 NAME() {                                 \
    u32 value;                                        \
    asm("mov.u32 %0, %%" REGISTER ";" : "=r"(value)); \
    return value;                                     \
  }
SPECIAL_REGISTER(cluster_index, "clusterid.x")
SPECIAL_REGISTER(cluster_count, "nclusterid.x")
SPECIAL_REGISTER(cluster_rank, "cluster_ctarank")
SPECIAL_REGISTER(cluster_size, "cluster_nctarank")

// A barrier for all threads of the cluster. After it they see whatever any of them wrote before.
DEVICE void publish_to_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of block `rank`, which must be running whenever the pointer is used.
template <class T> DEVICE T* in_block(T* shared, u32 rank) {
  T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(shared), "r"(rank));
  return remote;
}

// Counters in global memory. Whoever sees a count also sees what was written before it.

// Returns the count before.
DEVICE u32 count_up(u32* counter) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return before;
}

DEVICE u32 read_count(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

DEVICE void wait_for_count(const u32* counter, u32 count) {
  while (read_count(counter) != count) {}
}

// These two order no other memory, and take a fraction of the time.
DEVICE void count_up_unordered(u32* counter) {
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
DEVICE u64 read_unordered(const u64* counters) {
  u64 counts;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(counts) : "l"(counters) : "memory");
  return counts;
}

// mbarriers

DEVICE void barrier_init(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DEVICE void fence_barrier_init() { ON_HOPPER(asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory")); }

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
#if __CUDA_ARCH__ >= 900
#define POLL "mbarrier.try_wait"
#else
#define POLL "mbarrier.test_wait"
#endif
DEVICE void wait(u64* barrier, u32 parity) {
  asm volatile("{ .reg .pred over; AGAIN: " POLL ".parity.shared::cta.b64 over, [%0], %1; @!over bra AGAIN; }"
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

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }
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

// Reads an aligned vector if `valid`, and otherwise gives zeros, with no branch. Two bytes fill the low half of a word.
// L2 fetches the whole line, as the next loads will probably want the rest.
#define LOAD_IF(INSTRUCTION)                                                                   \
  asm volatile("{ .reg .pred valid; setp.ne.u32 valid, %5, 0; @valid " INSTRUCTION ", [%4]; }" \
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) : "l"(from), "r"(u32(valid)) : "memory")
template <int BYTES> DEVICE void load_global(u32* to, const char* from, bool valid) {
  u32 words[4] = {};
  if constexpr (BYTES == 16) LOAD_IF("ld.global.L2::128B.v4.b32 {%0, %1, %2, %3}");
  else if constexpr (BYTES == 8) LOAD_IF("ld.global.L2::128B.v2.b32 {%0, %1}");
  else if constexpr (BYTES == 4) LOAD_IF("ld.global.L2::128B.b32 %0");
  else LOAD_IF("ld.global.L2::128B.u16 %0");
  for (int i = 0; i < ceil_div(BYTES, 4); ++i) to[i] = words[i];
}

// Writes a raw vector to global memory if `valid`, with one instruction and no branch. Only 16 bytes can skip L1.
#define STORE_IF(INSTRUCTION, ...)                                                       \
  asm volatile("{ .reg .pred valid; setp.ne.u32 valid, %1, 0; @valid " INSTRUCTION "; }" \
               ::"l"(to), "r"(u32(valid)), __VA_ARGS__ : "memory")
template <bool SKIPS_L1 = false, class T> DEVICE void store_global(char* to, T vector, bool valid) {
  if constexpr (sizeof(T) == 16 && SKIPS_L1)
    STORE_IF("st.global.L1::no_allocate.v4.b32 [%0], {%2, %3, %4, %5}",
             "r"(vector.at[0]), "r"(vector.at[1]), "r"(vector.at[2]), "r"(vector.at[3]));
  else if constexpr (sizeof(T) == 16)
    STORE_IF("st.global.v4.b32 [%0], {%2, %3, %4, %5}",
             "r"(vector.at[0]), "r"(vector.at[1]), "r"(vector.at[2]), "r"(vector.at[3]));
  else if constexpr (sizeof(T) == 8) STORE_IF("st.global.v2.b32 [%0], {%2, %3}", "r"(vector.at[0]), "r"(vector.at[1]));
  else if constexpr (sizeof(T) == 4) STORE_IF("st.global.b32 [%0], %2", "r"(vector.at[0]));
  else if constexpr (sizeof(T) == 2) STORE_IF("st.global.b16 [%0], %2", "h"(vector));
  else STORE_IF("st.global.b8 [%0], %2", "h"(u16(vector)));
}

// Numbers

DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }

DEVICE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

template <class T> DEVICE T exp(T x) { return ::exp(x); }
template <class T> DEVICE T erfc(T x) { return ::erfc(x); }
DEVICE float clamped_magnitude(float x, float most) { return fminf(fabsf(x), most); }

#define OF_ONE_FLOAT(NAME, INSTRUCTION) \
  DEVICE float NAME(float x) {          \
    asm(INSTRUCTION ";" : "+f"(x));     \
    return x;                           \
  }
OF_ONE_FLOAT(relu, "max.NaN.f32 %0, %0, 0f00000000")
OF_ONE_FLOAT(rough_exp2, "ex2.approx.ftz.f32 %0, %0")
OF_ONE_FLOAT(rough_reciprocal, "rcp.approx.ftz.f32 %0, %0")

DEVICE tf32 round_to_tf32(float x) {
  tf32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded.bits) : "f"(x));
  return rounded;
}

// Rounds two floats to nearest even, as f16 or bf16.
template <class T> DEVICE Vector<T, 2> round_pair(float first, float second) {
  u32 pair;
  if constexpr (same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return bit_cast<Vector<T, 2>>(pair);
}

// Each of the selector's four low digits picks one of the eight bytes, which count from the low end of `low`.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

// These two are for Hopper. The first takes pairs of f16 or bf16, and the second gives a pair of f16.
template <class T> DEVICE u32 subtract_pairs(u32 a, u32 b) {
  if constexpr (same<T, f16>) asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 widen_e4m3_pair(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

// Tensor cores

// One warp's m16n8k8 product in f64. sm_80 has only m8n8k4, whose fragments are quarters of these.
DEVICE void mma(double& d0, double& d1, double& d2, double& d3, const double (&a)[4], const double (&b)[2]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+d"(d0), "+d"(d1), "+d"(d2), "+d"(d3)
               : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
  double* d[] = {&d0, &d1, &d2, &d3};
  for (int v = 0; v < 4; ++v)
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(*d[v % 2 * 2]), "+d"(*d[v % 2 * 2 + 1]) : "d"(a[v]), "d"(b[v / 2]));
#endif
}

#define MMA(SHAPE, TYPE, BITS)                                                    \
  asm volatile("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32"     \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)                           \
               : "r"(a[0] BITS), "r"(a[1] BITS), "r"(a[2] BITS), "r"(a[3] BITS), "r"(b[0] BITS), "r"(b[1] BITS))

// The same in TF32.
DEVICE void mma(float& d0, float& d1, float& d2, float& d3, const tf32 (&a)[4], const tf32 (&b)[2]) {
  MMA("m16n8k8", "tf32", .bits);
}

// One warp's m16n8k16 product in f16 or bf16, two elements to a register.
template <class T> DEVICE void mma_of_halves(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  float &d0 = d[0], &d1 = d[1], &d2 = d[2], &d3 = d[3];
  if constexpr (same<T, f16>) MMA("m16n8k16", "f16", );
  else MMA("m16n8k16", "bf16", );
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8i + j gives line j of matrix i, and gets a pair of each matrix.
#define LDMATRIX(TRANSPOSE)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANSPOSE ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(line)) : "memory")
template <bool TRANSPOSED> DEVICE void load_matrices(u32 (&to)[4], const void* line) {
  if constexpr (TRANSPOSED) LDMATRIX(".trans");
  else LDMATRIX("");
}

// The reverse of `load_matrices<true>`, on Hopper.
DEVICE void store_transposed_matrices(void* line, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(line)), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of an accumulator across the wait for the wgmma that writes it.
DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
DEVICE void pin(i32& sum) { asm volatile("" : "+r"(sum)::"memory"); }
DEVICE void pin(u32& fragment) { asm volatile("" : "+r"(fragment)::"memory"); }

// wgmma names each of its N / 2 accumulators, so each N needs its own text. Operands 0 to 2 are a, b and add.
#define ACC(AS, j) AS(d[j][0]), AS(d[j][1]), AS(d[j][2]), AS(d[j][3])
#define REGISTERS_8 "%3,%4,%5,%6"
#define REGISTERS_16 REGISTERS_8 ",%7,%8,%9,%10"
#define REGISTERS_24 REGISTERS_16 ",%11,%12,%13,%14"
#define REGISTERS_32 REGISTERS_24 ",%15,%16,%17,%18"
#define REGISTERS_48 REGISTERS_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define REGISTERS_64 REGISTERS_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define REGISTERS_96 REGISTERS_64 ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50"
#define REGISTERS_128 REGISTERS_96 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define REGISTERS_144 REGISTERS_128 ",%67,%68,%69,%70,%71,%72,%73,%74"
#define REGISTERS_160 REGISTERS_144 ",%75,%76,%77,%78,%79,%80,%81,%82"
#define REGISTERS_176 REGISTERS_160 ",%83,%84,%85,%86,%87,%88,%89,%90"
#define REGISTERS_192 REGISTERS_176 ",%91,%92,%93,%94,%95,%96,%97,%98"
#define REGISTERS_208 REGISTERS_192 ",%99,%100,%101,%102,%103,%104,%105,%106"
#define REGISTERS_224 REGISTERS_208 ",%107,%108,%109,%110,%111,%112,%113,%114"
#define REGISTERS_240 REGISTERS_224 ",%115,%116,%117,%118,%119,%120,%121,%122"
#define REGISTERS_256 REGISTERS_240 ",%123,%124,%125,%126,%127,%128,%129,%130"
#define ACC_8(AS) ACC(AS, 0)
#define ACC_16(AS) ACC_8(AS), ACC(AS, 1)
#define ACC_24(AS) ACC_16(AS), ACC(AS, 2)
#define ACC_32(AS) ACC_24(AS), ACC(AS, 3)
#define ACC_48(AS) ACC_32(AS), ACC(AS, 4), ACC(AS, 5)
#define ACC_64(AS) ACC_48(AS), ACC(AS, 6), ACC(AS, 7)
#define ACC_96(AS) ACC_64(AS), ACC(AS, 8), ACC(AS, 9), ACC(AS, 10), ACC(AS, 11)
#define ACC_128(AS) ACC_96(AS), ACC(AS, 12), ACC(AS, 13), ACC(AS, 14), ACC(AS, 15)
#define ACC_144(AS) ACC_128(AS), ACC(AS, 16), ACC(AS, 17)
#define ACC_160(AS) ACC_144(AS), ACC(AS, 18), ACC(AS, 19)
#define ACC_176(AS) ACC_160(AS), ACC(AS, 20), ACC(AS, 21)
#define ACC_192(AS) ACC_176(AS), ACC(AS, 22), ACC(AS, 23)
#define ACC_208(AS) ACC_192(AS), ACC(AS, 24), ACC(AS, 25)
#define ACC_224(AS) ACC_208(AS), ACC(AS, 26), ACC(AS, 27)
#define ACC_240(AS) ACC_224(AS), ACC(AS, 28), ACC(AS, 29)
#define ACC_256(AS) ACC_240(AS), ACC(AS, 30), ACC(AS, 31)

// The text that depends on the types: K with the types' names, and the scales and transposes that the form has.
template <class A, class B> struct Head;
#define HEAD(A, B, LETTERS) template <> struct Head<A, B> { static constexpr char TEXT[] = LETTERS; };
HEAD(f16, f16, "k16.f32.f16.f16")     HEAD(bf16, bf16, "k16.f32.bf16.bf16") HEAD(tf32, tf32, "k8.f32.tf32.tf32")
HEAD(e4m3, e4m3, "k32.f32.e4m3.e4m3") HEAD(e4m3, e5m2, "k32.f32.e4m3.e5m2")
HEAD(e5m2, e4m3, "k32.f32.e5m2.e4m3") HEAD(e5m2, e5m2, "k32.f32.e5m2.e5m2")
HEAD(i8, i8, "k32.s32.s8.s8")         HEAD(i8, u8, "k32.s32.s8.u8")
HEAD(u8, i8, "k32.s32.u8.s8")         HEAD(u8, u8, "k32.s32.u8.u8")
struct IntegerTail { static constexpr char TEXT[] = " "; };
struct FloatTail { static constexpr char TEXT[] = ", 1, 1"; };
template <bool A_K_MAJOR, bool B_K_MAJOR> struct HalfTail {
  static constexpr char TEXT[] = {',', '1', ',', '1', ',', '1' - A_K_MAJOR, ',', '1' - B_K_MAJOR, 0};
};
template <bool B_K_MAJOR> struct RegisterTail {
  static constexpr char TEXT[] = {',', '1', ',', '1', ',', '1' - B_K_MAJOR, 0};
};

#define WGMMA(N, HEAD_AT, TAIL_AT, AS, A_AT, ...)                                                       \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, %2, 0; wgmma.mma_async.sync.aligned.m64n" #N HEAD_AT \
               " {" REGISTERS_##N "}, " A_AT ", %1, add" TAIL_AT "; }"                                  \
               : "+l"(a), "+l"(b), "+r"(add), ACC_##N(AS) : "C"(Head<A, B>::TEXT), __VA_ARGS__)
#define WGMMA_OF_WIDTH(N, HEAD_AT, TAIL_AT, FRAGMENT_AT)                                             \
  template <class A, class B, bool A_K_MAJOR, bool B_K_MAJOR, class Accumulator>                     \
  DEVICE void wgmma(Accumulator (&d)[N / 8][4], u64 a, u64 b, u32 add) {                             \
    using PlainTail = Either<same<Accumulator, float>, FloatTail, IntegerTail>;                      \
    using Tail = Either<sizeof(A) == 2, HalfTail<A_K_MAJOR, B_K_MAJOR>, PlainTail>;                  \
    if constexpr (same<Accumulator, float>) WGMMA(N, HEAD_AT, TAIL_AT, "+f", "%0", "C"(Tail::TEXT)); \
    else WGMMA(N, HEAD_AT, TAIL_AT, "+r", "%0", "C"(Tail::TEXT));                                    \
  }                                                                                                  \
  template <class B, bool B_K_MAJOR, class A = B>                                                    \
  DEVICE void wgmma_from_registers(float (&d)[N / 8][4], const u32 (&fragment)[4], u64 b, u32 add) { \
    u64 a = 0;                                                                                       \
    WGMMA(N, HEAD_AT, TAIL_AT, "+f", FRAGMENT_AT, "C"(RegisterTail<B_K_MAJOR>::TEXT),                \
          "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3]));                   \
  }

// One warpgroup's product of 64 x N, over 32 bytes of K, of the matrices that descriptors `a` and `b` name.
// It overwrites d unless `add`. Only 16-bit types may be MN-major, or have A in registers, laid out as mma.sync's.
WGMMA_OF_WIDTH(8, "%7", "%8", "{%9,%10,%11,%12}")
WGMMA_OF_WIDTH(16, "%11", "%12", "{%13,%14,%15,%16}")
WGMMA_OF_WIDTH(24, "%15", "%16", "{%17,%18,%19,%20}")
WGMMA_OF_WIDTH(32, "%19", "%20", "{%21,%22,%23,%24}")
WGMMA_OF_WIDTH(48, "%27", "%28", "{%29,%30,%31,%32}")
WGMMA_OF_WIDTH(64, "%35", "%36", "{%37,%38,%39,%40}")
WGMMA_OF_WIDTH(96, "%51", "%52", "{%53,%54,%55,%56}")
WGMMA_OF_WIDTH(128, "%67", "%68", "{%69,%70,%71,%72}")
WGMMA_OF_WIDTH(144, "%75", "%76", "{%77,%78,%79,%80}")
WGMMA_OF_WIDTH(160, "%83", "%84", "{%85,%86,%87,%88}")
WGMMA_OF_WIDTH(176, "%91", "%92", "{%93,%94,%95,%96}")
WGMMA_OF_WIDTH(192, "%99", "%100", "{%101,%102,%103,%104}")
WGMMA_OF_WIDTH(208, "%107", "%108", "{%109,%110,%111,%112}")
WGMMA_OF_WIDTH(224, "%115", "%116", "{%117,%118,%119,%120}")
WGMMA_OF_WIDTH(240, "%123", "%124", "{%125,%126,%127,%128}")
WGMMA_OF_WIDTH(256, "%131", "%132", "{%133,%134,%135,%136}")

}  // namespace einfold::ptx
