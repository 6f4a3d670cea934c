// The tiled kernel: a mainloop, a producer for each operand, an epilogue and a scheduler.
//
// A block's warps have three roles, which meet only at two rings in shared memory:
//   producers --stages--> consumers --chunks--> storers
#pragma once
#include "fma.cuh"
#include "gather.cuh"
#include "mma.cuh"
#include "staged_c.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

namespace einfold {

template <class Mainloop, class ProducerA, class ProducerB, class Output, Inputs INPUTS, int CHUNK, bool LINES_ARE_ROWS,
          Reduction REDUCTION>
struct Contraction {
  static constexpr bool MAY_PASS = REDUCTION != Reduction::none;
  using Finish = Epilogue<Mainloop, Output, INPUTS, CHUNK, LINES_ARE_ROWS, MAY_PASS>;
  static constexpr bool GATHERS = ProducerA::GATHERS || ProducerB::GATHERS;
  // With four warpgroups a consumer gets 192 registers, and ptxas wants each instruction to fit in 128.
  // A mainloop that needs more makes do with three, one of them shared by the producers and the storers.
  static constexpr bool WIDE = Mainloop::COLUMNS > 192 || Mainloop::SUM_REGISTERS > 128;
  static constexpr int PRODUCER_WARPS = WIDE ? 2 : 4, STORER_WARPS = PRODUCER_WARPS, CONSUMER_WARPS = 8;
  static constexpr int THREADS = (PRODUCER_WARPS + STORER_WARPS + CONSUMER_WARPS) * WARP, BLOCKS_PER_SM = 1;
  static constexpr int CONSUMER_REGISTERS = Mainloop::SUM_REGISTERS > 128 ? 224 : 192;
  static constexpr int HELPER_REGISTERS = WIDE ? 504 - 2 * CONSUMER_REGISTERS : 256 - CONSUMER_REGISTERS;
  static_assert(!(WIDE && GATHERS), "a gather needs a whole warpgroup");

  struct Params {
    Tensors tensors;
    Scheduler scheduler;
    RingPlace stages;
    u32 b_at;     // in a stage
    u32 b_stays;  // every stage holds the same tile of B on every lap, so it is loaded on the first only
    u32 ticket_at;
    typename Mainloop::Params mainloop;
    typename Finish::Params epilogue;
    typename ProducerA::Params a;
    typename ProducerB::Params b;
  };

  DEVICE static void run(const Params& p) {
    bool paired = p.scheduler.cluster_size() > 1;
    u32 warp = ptx::uniform(ptx::thread_index() / WARP);
    set_up(p, warp);
    ptx::fence_barrier_init();
    ptx::sync_block();
    if (paired) ptx::sync_cluster();
    if (!p.tensors.operands.wait_for_turn()) return;
    u32 unit = first_unit(p);

    if (warp < PRODUCER_WARPS + STORER_WARPS) {
      ptx::shrink_registers<HELPER_REGISTERS>();
      auto a = [&] { return ProducerA(p.a, p.tensors, p.scheduler); };
      auto b = [&] { return ProducerB(p.b, p.tensors, p.scheduler); };
      if (warp >= PRODUCER_WARPS) store(p, unit);
      else if constexpr (GATHERS) produce(p, unit, a(), b());
      else if (warp == A) produce(p, unit, a());
      else if (warp == B) produce(p, unit, b());
    } else {
      ptx::grow_registers<CONSUMER_REGISTERS>();
      consume(p, unit, warp - PRODUCER_WARPS - STORER_WARPS);
    }
    if (paired) ptx::sync_cluster();  // the partner may still arrive at this block's barriers
  }

  DEVICE static void set_up(const Params& p, u32 warp) {
    if (warp >= PRODUCER_WARPS + STORER_WARPS) {
      init_ring(p.stages, ProducerA::ARRIVALS + ProducerB::ARRIVALS, CONSUMER_WARPS * p.scheduler.cluster_size(),
                warp - PRODUCER_WARPS - STORER_WARPS, CONSUMER_WARPS);
    } else if (warp >= PRODUCER_WARPS) {
      constexpr int EMPTIERS = Finish::STAGES_C ? STORER_WARPS * WARP : STORER_WARPS;  // each thread's copies count
      init_ring(p.epilogue.chunks, CONSUMER_WARPS, EMPTIERS, warp - PRODUCER_WARPS, STORER_WARPS);
      if constexpr (Finish::HAS_VECTORS)
        init_ring(p.epilogue.vectors, STORER_WARPS, CONSUMER_WARPS, warp - PRODUCER_WARPS, STORER_WARPS);
    } else if (warp == A) {
      ProducerA::warm_up(p.a);
    } else if (warp == B) {
      ProducerB::warm_up(p.b);
    }
  }

  DEVICE static u32 first_unit(const Params& p) {
    if constexpr (REDUCTION != Reduction::serial) return p.scheduler.cluster_index();
    u32* ticket = reinterpret_cast<u32*>(ptx::shared_memory() + p.ticket_at);
    if (ptx::thread_index() == 0 && p.scheduler.rank() == 0) *ticket = take_ticket(p.tensors.operands);
    ptx::sync_block();
    return ptx::uniform(p.scheduler.cluster_size() > 1 ? ptx::from_first_block(ticket) : *ticket);
  }

  // Feeds the stages from both operands, or from one.
  template <class... Producers> DEVICE static void produce(const Params& p, u32 unit, Producers... producers) {
    Ring stages(p.stages);
    bool b_is_loaded = false;
    p.scheduler.template for_each<REDUCTION>(unit, [&](const Work& work) {
      (producers.begin(work), ...);
#pragma unroll 1
      for (u32 k = work.first_k; k < work.end_k; ++k, stages.advance()) {
        b_is_loaded |= p.b_stays & stages.lap;
        (producers.seek(k), ...);
        stages.wait_until_empty();
        auto feed = [&](const auto& producer) {
          if (producer.OPERAND == A) producer.load(stages.data(), stages.full());
          else if (b_is_loaded) producer.pass(stages.full());
          else producer.load(stages.data() + p.b_at, stages.full());
        };
        (feed(producers), ...);
      }
    });
  }

  DEVICE static void store(const Params& p, u32 unit) {
    constexpr int STORERS = STORER_WARPS * WARP;
    using StorerWithC = Refiller<Finish, CHUNK, LINES_ARE_ROWS, MAY_PASS, STORERS>;
    Either<Finish::STAGES_C, StorerWithC, typename Finish::template Storer<STORERS>> storer(p.epilogue, p.tensors);
    p.scheduler.template for_each<REDUCTION>(unit, [&](const Work& work) { storer.store(work); });
    if constexpr (Finish::STAGES_C) storer.flush();
  }

  DEVICE static void consume(const Params& p, u32 unit, u32 warp) {
    Ring stages(p.stages);
    typename Finish::Stager stager(p.epilogue, p.tensors, warp);
    using Sum = typename Mainloop::Sum;
    constexpr int CONSUMERS = CONSUMER_WARPS * WARP, COUNT = sizeof(Sums<Mainloop>) / sizeof(Sum);
    Reducer<REDUCTION, CONSUMERS, Sum, COUNT> reducer{p.tensors.operands, ptx::thread_index() % CONSUMERS, CONSUMERS};
    p.scheduler.template for_each<REDUCTION>(unit, [&](const Work& work) {
      Sums<Mainloop> sums;
      Mainloop::template run<GATHERS>(sums, p.mainloop, p.tensors, p.scheduler, work, stages, warp);
      if (p.epilogue.chunks.data_at == p.stages.data_at) ptx::sync_team<3, CONSUMERS>();  // the stages become chunks
      if (reducer.complete(reinterpret_cast<Sum(&)[COUNT]>(sums), work.piece)) stager.stage(sums);
      else stager.pass();
    });
  }
};

}  // namespace einfold
