// The tiled kernel: a scheduler, a mainloop, a producer for each operand, and an epilogue.
//
// A block's warps have three roles, which meet only at two rings in shared memory:
//   producers --stages--> consumers --chunks--> storers
//
// A stock kernel serves every layout of its tile. It has EitherMajor tiles, StockGathers, lines that are chosen
// AT_RUN_TIME, and Reduction::stock.
#pragma once
#include "dot_epilogue.cuh"
#include "fma.cuh"
#include "gather.cuh"
#include "groups.cuh"
#include "mma.cuh"
#include "staged_c.cuh"
#include "tma.cuh"
#include "widening.cuh"

namespace einfold {

template <class Scheduler, class Mainloop, class ProducerA, class ProducerB, class Output, Inputs INPUTS, int CHUNK,
          int LINES_ARE_ROWS, Reduction REDUCTION>
struct Contraction {
  static constexpr bool MAY_PASS = REDUCTION != Reduction::none, IS_STOCK = REDUCTION == Reduction::stock;
  using Epilogue = Either<INPUTS == Inputs::dot, DotEpilogue<Mainloop, Output>,
                          einfold::Epilogue<Mainloop, Output, INPUTS, CHUNK, LINES_ARE_ROWS, MAY_PASS>>;
  using Scales = typename Mainloop::Scales;
  static constexpr bool IS_GROUPED = Scheduler::RAGGED != Ragged::none;
  static constexpr bool GATHERS = ProducerA::GATHERS || ProducerB::GATHERS;
  // With four warpgroups a consumer gets 192 registers, and ptxas wants each instruction to fit in 128.
  // A mainloop that needs more makes do with three, one of them shared by the producers and the storers.
  static constexpr bool WIDE = Mainloop::COLUMNS > 192 || Mainloop::ACC_REGISTERS > 128;
  static constexpr int PRODUCER_WARPS = WIDE ? 2 : 4, STORER_WARPS = PRODUCER_WARPS, CONSUMER_WARPS = 8;
  static constexpr int STORERS = STORER_WARPS * WARP, CONSUMERS = CONSUMER_WARPS * WARP;
  static constexpr int THREADS = (PRODUCER_WARPS + STORER_WARPS + CONSUMER_WARPS) * WARP, BLOCKS_PER_SM = 1;
  static constexpr int USUAL_REGISTERS = Mainloop::ACC_REGISTERS > 128 ? 224 : 192;
  static constexpr int HELPER_REGISTERS = WIDE ? 504 - 2 * USUAL_REGISTERS : 256 - USUAL_REGISTERS;
  // The largest stock tiles would spill, so their consumers take some from storers that have only D to write.
  static constexpr bool BORROWS = IS_STOCK && GATHERS && Mainloop::ACC_REGISTERS == 128 && INPUTS == Inputs::none;
  // TMA's producers need few, and leave some to the storers.
  static constexpr bool LENDS = !GATHERS && !WIDE && INPUTS != Inputs::matrices;
  static constexpr int CONSUMER_REGISTERS = USUAL_REGISTERS + 8 * BORROWS;
  static constexpr int PRODUCER_REGISTERS = HELPER_REGISTERS - 16 * LENDS;
  static constexpr int STORER_REGISTERS = HELPER_REGISTERS + 16 * LENDS - 16 * BORROWS;
  static constexpr bool SPARE_WARPS_LOAD_SCALES = !same<Scales, NoScales> && !GATHERS && !WIDE;
  static_assert(!(WIDE && GATHERS), "a gather needs a whole warpgroup");

  struct CommonParams {
    Tensors tensors;
    Scheduler scheduler;
    RingPlace stages;
    u32 ticket_at;
    typename Mainloop::Params mainloop;
    typename Epilogue::Params epilogue;
    typename ProducerA::Params a;
    typename ProducerB::Params b;
  };
  // A kernel that gathers leaves at most one operand to TMA.
  struct ParamsWithTma : CommonParams { TmaParams tma; };
  using Params = Either<ProducerA::MAY_BE_TMA, ParamsWithTma, CommonParams>;

  // Each role sets itself up and then calls `start`.
  DEVICE static void run(const Params& p) {
    const Tensors& tensors = p.tensors;
    const Cluster& cluster = p.scheduler.cluster;
    if (tensors.operands.gate && !tensors.operands.wait_for_turn()) return;
    u32 warp = ptx::warp_index();
    if (warp < PRODUCER_WARPS + STORER_WARPS) {
      if (STORER_REGISTERS != PRODUCER_REGISTERS && warp >= PRODUCER_WARPS) ptx::shrink_registers<STORER_REGISTERS>();
      else ptx::shrink_registers<PRODUCER_REGISTERS>();
      if (warp >= PRODUCER_WARPS) store(p, warp - PRODUCER_WARPS);
      else if constexpr (ProducerA::MAY_BE_TMA)
        produce(p, TmaProducer<false>(p.tma, tensors, cluster), ProducerA(p.a, tensors, cluster),
                ProducerB(p.b, tensors, cluster));
      else if constexpr (INPUTS == Inputs::dot)
        produce(p, ProducerA(p.a, tensors, cluster), ProducerB(p.b, tensors, cluster), typename Epilogue::Pacer{});
      else if constexpr (GATHERS) produce(p, ProducerA(p.a, tensors, cluster), ProducerB(p.b, tensors, cluster));
      else if (warp <= B) produce_by_tma(p, warp == A ? p.a : p.b);
      else if constexpr (SPARE_WARPS_LOAD_SCALES) load_scales(p, warp - 2);
      else start(p);
    } else {
      consume(p, warp - PRODUCER_WARPS - STORER_WARPS);
    }
    if (cluster.size() > 1) ptx::sync_cluster();  // the partner may still arrive at this block's barriers
  }

  // Returns the block's first unit of work, once its rings are ready and the kernel before it has ended.
  DEVICE static u32 start(const Params& p) {
    bool paired = p.scheduler.cluster.size() > 1;
    ptx::fence_barrier_init();
    if constexpr (SPARE_WARPS_LOAD_SCALES) {  // those are the last to be ready, so only the storers wait for them
      u32 warp = ptx::warp_index();
      bool is_spare = warp > B && warp < PRODUCER_WARPS, stores = warp / STORER_WARPS == 1;
      if (!is_spare) ptx::sync_scattered_team<4, THREADS - 2 * WARP>();
      if (is_spare || stores) ptx::sync_scattered_team<5, STORERS + 2 * WARP>();
    } else {
      ptx::sync_roles();
    }
    if (paired) ptx::sync_cluster();
    ptx::follow_previous_kernel();
    if constexpr (REDUCTION != Reduction::serial) return p.scheduler.cluster.index();
    u32* ticket = reinterpret_cast<u32*>(ptx::shared_memory() + p.ticket_at);
    if (ptx::thread_index() == 0 && p.scheduler.cluster.rank() == 0) *ticket = take_ticket(p.tensors.operands);
    ptx::sync_roles();
    return ptx::uniform(paired ? ptx::from_first_block(ticket) : *ticket);
  }

  DEVICE static void produce_by_tma(const Params& p, const TmaParams& operand) {
    TmaProducer<same<Scales, NoScales> || SPARE_WARPS_LOAD_SCALES> tma(operand, p.tensors, p.scheduler.cluster);
    if constexpr (Scheduler::RAGGED == Ragged::columns) produce(p, tma, WaveBarrier{p.scheduler.p, p.tensors.operands});
    else produce(p, tma);
  }

  template <class... Producers> DEVICE static void produce(const Params& p, Producers... producers) {
    if constexpr (same<Scales, NoScales> || SPARE_WARPS_LOAD_SCALES) fill_stages(p, producers...);
    else load_scales(p, ptx::warp_index(), producers...);
  }

  template <class... Producers> DEVICE static void load_scales(const Params& p, u32 side, Producers... producers) {
    using Loader = typename Scales::template Loader<typename Mainloop::Params>;
    if constexpr (sizeof...(producers) == 0)
      if (!(side == A ? Scales::Rows::COUNT : Scales::Columns::COUNT)) return void(start(p));
    fill_stages(p, producers..., Loader{p.mainloop, p.tensors, side});
  }

  // Fills the stages from both operands, or from one. Finding the first tile takes over a microsecond, so that comes
  // before `start`, unless a ticket or a table is to name the tile. Otherwise no block is without one.
  //
  // The innermost loop is one warp's latency, which sets the pace of small stages. So a producer locates several
  // k-tiles at a time, and `seek` returns the end of them.
  template <class... Producers> DEVICE static void fill_stages(const Params& p, Producers... producers) {
    constexpr bool STARTS_FIRST = REDUCTION == Reduction::serial || IS_GROUPED;
    Ring stages(p.stages);
    bool has_started = STARTS_FIRST;
    u32 unit = has_started ? start(p) : p.scheduler.cluster.index();
    p.scheduler.template for_each<REDUCTION>(unit, p.tensors.operands, [&](const auto& work) {
      (producers.begin(work, stages.phase), ...);
#pragma unroll 1
      for (u32 k = work.first_k; k < work.end_k;) {
        u32 end = work.end_k;
        ((end = lesser(end, producers.seek(work, k))), ...);
        if (!STARTS_FIRST && !has_started) start(p);
        has_started = true;
#pragma unroll 1
        for (; k < end; ++k, stages.advance()) {
          stages.wait_until_empty();
          (producers.load(stages.data(), stages.full(), k), ...);
        }
      }
    });
  }

  DEVICE static void store(const Params& p, u32 warp) {
    init_ring(p.epilogue.chunks, CONSUMERS, STORERS, warp, STORER_WARPS);
    if constexpr (Epilogue::HAS_BROADCASTS) init_ring(p.epilogue.broadcasts, STORERS, CONSUMERS, warp, STORER_WARPS);
    u32 unit = start(p);
    using Storer = typename Epilogue::template Storer<STORERS, LENDS>;
    using StorerWithC = Refiller<Epilogue, Storer, CHUNK, MAY_PASS, STORERS>;
    Either<Epilogue::STAGES_C, StorerWithC, Storer> storer(p.epilogue, p.tensors);
    p.scheduler.template for_each<REDUCTION>(unit, p.tensors.operands, [&](const auto& work) { storer.store(work); });
    if constexpr (Epilogue::STAGES_C) storer.flush();
  }

  DEVICE static void consume(const Params& p, u32 warp) {
    u32 releases = CONSUMER_WARPS * Mainloop::RELEASES * p.scheduler.cluster.size();
    u32 arrivals = ProducerA::arrivals(p.a) + ProducerB::arrivals(p.b) + Scales::ARRIVALS;
    init_ring(p.stages, arrivals, releases, warp, CONSUMER_WARPS);
    u32 unit = start(p);
    ptx::grow_registers<CONSUMER_REGISTERS>();
    Ring stages(p.stages);
    typename Epilogue::Stager stager(p.epilogue, p.tensors, warp);
    using Accumulator = typename Mainloop::Accumulator;
    constexpr int COUNT = sizeof(Accumulators<Mainloop>) / sizeof(Accumulator);
    u32 consumer = ptx::thread_index() % CONSUMERS;
    Reducer<REDUCTION, CONSUMERS, Accumulator, COUNT> reducer{p.tensors.operands, consumer, CONSUMERS};
    auto add_up = [&](const auto& work, auto find_piece) {
      Accumulators<Mainloop> acc;
      if (IS_GROUPED && work.end_k == 0) clear(acc);
      else Mainloop::template run<GATHERS>(acc, p.mainloop, p.tensors, p.scheduler.cluster, work, stages, warp);
      if (p.epilogue.chunks.data_at == p.stages.data_at) ptx::sync_team<3, CONSUMERS>();  // the stages become chunks
      bool is_whole = IS_STOCK && !p.tensors.operands.counters;
      auto& all = reinterpret_cast<Accumulator(&)[COUNT]>(acc);
      if (is_whole || reducer.complete(all, find_piece())) stager.stage(acc, work);
      else stager.pass();
    };
    if constexpr (IS_STOCK) p.scheduler.for_each_finding_pieces_late(unit, add_up);
    else p.scheduler.template for_each<REDUCTION>(unit, p.tensors.operands, [&](auto work) {
      // A closing dot gains more from steps that overlap than from skipping those that hold only zeros.
      if constexpr (INPUTS == Inputs::dot) work.ends_sum = false;
      add_up(work, [&] { return work.piece; });
    });
  }
};

}  // namespace einfold
