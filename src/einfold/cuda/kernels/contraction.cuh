// The tiled kernel: a mainloop, a producer for each operand, an epilogue and a scheduler.
//
// A block's warps have three roles, which meet only at two rings in shared memory:
//   producers --stages--> consumers --chunks--> storers
#pragma once
#include "epilogue.cuh"
#include "gather.cuh"
#include "mma.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

namespace einfold {

template <class Mainloop, class ProducerA, class ProducerB, class Output, int CHUNK, bool LINES_ARE_ROWS>
struct Contraction {
  using Finish = Epilogue<Mainloop, Output, CHUNK, LINES_ARE_ROWS>;
  static constexpr bool GATHERS = ProducerA::GATHERS || ProducerB::GATHERS;
  // ptxas wants each instruction to fit the registers that a thread starts with: for the widest wgmma, 384 threads.
  static constexpr bool WIDE = Mainloop::COLUMNS > 192;
  static constexpr int PRODUCER_WARPS = WIDE ? 2 : 4, STORER_WARPS = PRODUCER_WARPS, CONSUMER_WARPS = 8;
  static constexpr int THREADS = (PRODUCER_WARPS + STORER_WARPS + CONSUMER_WARPS) * WARP, BLOCKS_PER_SM = 1;
  static_assert(!(WIDE && GATHERS), "a gather needs a whole warpgroup");

  struct Params {
    Tensors tensors;
    Scheduler scheduler;
    RingPlace stages;
    u32 b_at;  // in a stage
    typename Mainloop::Params mainloop;
    typename Finish::Params epilogue;
    typename ProducerA::Params a;
    typename ProducerB::Params b;
  };

  DEVICE static void run(const Params& p) {
    bool paired = p.scheduler.cluster_size() > 1;
    init_ring(p.stages, ProducerA::ARRIVALS + ProducerB::ARRIVALS, CONSUMER_WARPS * p.scheduler.cluster_size());
    init_ring(p.epilogue.chunks, CONSUMER_WARPS, STORER_WARPS);
    ptx::fence_barrier_init();
    if (paired) ptx::sync_cluster();
    else ptx::sync_block();
    ptx::follow_previous_kernel();

    u32 warp = ptx::uniform(ptx::thread_index() / WARP);
    if (warp < PRODUCER_WARPS) {
      if constexpr (!WIDE) ptx::shrink_registers<64>();
      auto a = [&] { return ProducerA(p.a, p.tensors, p.scheduler); };
      auto b = [&] { return ProducerB(p.b, p.tensors, p.scheduler); };
      if constexpr (GATHERS) produce(p, a(), b());
      else if (warp == A) produce(p, a());
      else if (warp == B) produce(p, b());
    } else if (warp < PRODUCER_WARPS + STORER_WARPS) {
      if constexpr (!WIDE) ptx::shrink_registers<64>();
      typename Finish::template Storer<STORER_WARPS * WARP> storer(p.epilogue, p.tensors);
      p.scheduler.for_each([&](const Work& work) { storer.store(work); });
    } else {
      if constexpr (!WIDE) ptx::grow_registers<192>();
      consume(p, warp - PRODUCER_WARPS - STORER_WARPS);
    }
    if (paired) ptx::sync_cluster();  // the partner may still arrive at this block's barriers
  }

  // Feeds the stages from both operands, or from one.
  template <class... Producers> DEVICE static void produce(const Params& p, Producers... producers) {
    Ring stages(p.stages);
    p.scheduler.for_each([&](const Work& work) {
      (producers.begin(work), ...);
#pragma unroll 1
      for (u32 k = work.first_k; k < work.end_k; ++k, stages.advance()) {
        (producers.seek(k), ...);
        stages.wait_until_empty();
        (producers.load(stages.data() + (Producers::OPERAND == B ? p.b_at : 0), stages.full()), ...);
      }
    });
  }

  DEVICE static void consume(const Params& p, u32 warp) {
    Ring stages(p.stages);
    typename Finish::Stager stager(p.epilogue, p.tensors, warp);
    p.scheduler.for_each([&](const Work& work) {
      typename Mainloop::Sums sums;
      Mainloop::template run<GATHERS>(sums, p.mainloop, p.tensors, p.scheduler, work, stages, warp);
      stager.stage(sums);
    });
  }
};

}  // namespace einfold
