// Who a thread is, and the barriers that count threads: of a warp, a team, a block and a cluster.
#include <cstring>

#include "cluster.h"

namespace machine {
namespace {

Warp& my_warp() { return self->block->warps[self->index / WARP]; }

void meet(Waiters& waiters, u32 threads, const char* instruction) {
  if (waiters.size() + 1 < threads) sleep_in(waiters, instruction);
  else wake(waiters);
}

void expect_converged(const char* instruction) {
  const Waiters& early = my_warp().waiters;
  if (!early.empty() && early[0]->waits_at != instruction && strcmp(early[0]->waits_at, instruction))
    fail("the warp diverges: one lane is at %s and another at %s", early[0]->waits_at, instruction);
}

}  // namespace

u32 thread_index() { return self->index; }
u32 block_index() { return self->block->index; }
u32 block_count() { return cluster.launch.blocks; }
u32 block_size() { return cluster.launch.threads; }
u32 cluster_size() { return cluster.launch.cluster_size; }

Block& block_of_rank(u32 rank) {
  if (rank >= cluster.blocks.size()) fail("a cluster of %zu has no block of rank %u", cluster.blocks.size(), rank);
  return cluster.blocks[rank];
}

void as_warp(const char* instruction, void* offer, void (*action)(void* const* offers)) {
  Warp& warp = my_warp();
  expect_converged(instruction);
  warp.offers[self->index % WARP] = offer;
  if (warp.waiters.size() + 1 == WARP) action(warp.offers.data());
  meet(warp.waiters, WARP, instruction);
}

void expect_uniform(u32 value) {
  as_warp("uniform", &value, [](void* const* offers) {
    for (u32 lane = 1; lane < WARP; ++lane)
      if (memcmp(offers[lane], offers[0], sizeof(u32))) fail("a uniform value differs between lanes 0 and %u", lane);
  });
}

u32 from_lane(u32 value, u32 lane) {
  struct Offer { u32 value, lane, result; } mine{value, lane % WARP, 0};
  as_warp("from_lane", &mine, [](void* const* offers) {
    auto of = [&](u32 lane) { return static_cast<Offer*>(offers[lane]); };
    for (u32 lane = 0; lane < WARP; ++lane) of(lane)->result = of(of(lane)->lane)->value;
  });
  return mine.result;
}

void sync_warp() {
  expect_converged("sync_warp");
  meet(my_warp().waiters, my_warp().running, "sync_warp");
}

void sync_block() { meet(self->block->named_barriers[0], self->block->running, "sync_block"); }

void sync_team(u32 id, u32 threads) {
  if (id < 1 || id > 15 || threads % WARP) fail("there is no named barrier %u for %u threads", id, threads);
  meet(self->block->named_barriers[id], threads, "sync_team");
}

bool any_in_team(u32 id, u32 threads, bool yes) {
  const Waiters& early = self->block->named_barriers.at(id);
  self->vote = yes || (!early.empty() && early.back()->vote);
  if (early.size() + 1 >= threads)
    for (Thread* thread : early) thread->vote = self->vote;
  sync_team(id, threads);
  return self->vote;
}

void sync_cluster() { meet(cluster.at_cluster_barrier, cluster.running, "sync_cluster"); }

// A thread that exits counts as arrived, except in a team, whose size is given.
void leave_barriers() {
  Warp& warp = my_warp();
  Block& block = *self->block;
  if (--warp.running == warp.waiters.size() && warp.running && !strcmp(warp.waiters[0]->waits_at, "sync_warp"))
    wake(warp.waiters);
  if (--block.running == block.named_barriers[0].size()) wake(block.named_barriers[0]);
  if (--cluster.running == cluster.at_cluster_barrier.size()) wake(cluster.at_cluster_barrier);
}

}  // namespace machine
