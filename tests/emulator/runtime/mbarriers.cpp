// mbarriers. A phase ends when it lacks neither arrivals nor bytes.
#include <cstdlib>
#include <cstring>

#include "cluster.h"

namespace machine {
namespace {

constexpr int MAX_COUNT = (1 << 20) - 1;
// The state is kept aside. This stands in shared memory, so that a store over a barrier shows.
constexpr u64 MARK = 0xfffa'fffb'fffc'fffd;

char* place_of(Block& block, const u64* pointer) {
  expect_aligned(pointer, sizeof MARK, "mbarrier");
  return shared_bytes(block, address_in_block(pointer), sizeof MARK);
}

}  // namespace

Mbarrier& mbarrier_in(Block& block, const u64* pointer) {
  u32 address = address_in_block(pointer);
  if (!block.running) fail("block %u has exited, and its mbarrier is still used", block.index);
  if (memcmp(place_of(block, pointer), &MARK, sizeof MARK))
    fail("the mbarrier at offset %u of block %u is uninitialised or overwritten", address - SHARED_BASE, block.index);
  return block.mbarriers[address];
}

void count_off(Mbarrier& barrier, int arrivals, int bytes) {
  barrier.pending_arrivals -= arrivals;
  barrier.pending_bytes -= bytes;
  if (barrier.pending_arrivals < 0 || abs(barrier.pending_bytes) > MAX_COUNT)
    fail("the mbarrier at offset %u gets too many arrivals or bytes in one phase", barrier.address - SHARED_BASE);
  if (barrier.pending_arrivals || barrier.pending_bytes) return;
  barrier.pending_arrivals = barrier.arrivals;
  ++barrier.phase;
  wake(barrier.waiters);
}

void barrier_init(u64* barrier, u32 arrivals) {
  if (arrivals < 1 || arrivals > MAX_COUNT) fail("an mbarrier cannot count %u arrivals", arrivals);
  memcpy(place_of(*self->block, barrier), &MARK, sizeof MARK);
  u32 address = address_in_block(barrier);
  self->block->mbarriers[address] = {address, int(arrivals), int(arrivals)};
}

void arrive(u64* barrier, u32 expected_bytes) {
  count_off(mbarrier_in(*self->block, barrier), 1, -int(expected_bytes));
}

void arrive_in_block(u64* barrier, u32 rank) { count_off(mbarrier_in(block_of_rank(rank), barrier), 1, 0); }

// A thread that sleeps through two phases misses both, as on the GPU.
void wait(u64* pointer, u32 parity) {
  Mbarrier& barrier = mbarrier_in(*self->block, pointer);
  self->waits_for = &barrier;
  while (barrier.phase % 2 == parity) sleep_in(barrier.waiters, "wait");
  self->waits_for = nullptr;
}

}  // namespace machine
