// Which tiles a block computes, over what part of K, and in what order.
//
// A scheduler is the tiled kernel's first template argument, and a member of its parameters. It has a `cluster`, and
//
//   template <Reduction, class Visit> void for_each(u32 first_unit, const Operands&, Visit visit) const;
//
// which visits each Work of this block. Every warp calls it, so it must give them all the same sequence.
// A stock kernel also needs `for_each_finding_pieces_late`.
#pragma once
#include "index.cuh"
#include "reduction.cuh"

namespace einfold {

// Which of a kernel's modes comes in runs of unequal length: see groups.cuh.
enum class Ragged { none, columns, terms };
constexpr int RAGGED_BOX = 32, RAGGED_STEP = 16;  // ragged columns are loaded, and multiplied, in multiples of these

struct Span { u32 first, end; };

// A part of K of one tile of one problem. The problems of a dense contraction are the indices of L.
struct Work {
  static constexpr Ragged RAGGED = Ragged::none;

  u32 m, n, problem, first_k, end_k;  // all but the problem count tiles
  Piece piece;
  bool ends_sum = false;  // whether its last k-tile is the problem's

  // An element's byte offset in a tensor is the sum of the problem's origin and those of its row, column and term.
  template <Role ROLE> DEVICE i64 origin(const Tensors& tensors) const {
    return tensors.space.offset<ROLE>(tensors.l, problem, 0);
  }

  template <Role ROLE, bool OF_ROWS, int COUNT>
  DEVICE void locate(i64 (&offsets)[COUNT], const Tensors& tensors, u32 position, u32 step) const {
    tensors.space.locate<ROLE>(offsets, OF_ROWS ? tensors.m : tensors.n, OF_ROWS ? m : n, position, step);
  }

  // Where M or N is one mode: its indices from the tile's first on.
  template <bool OF_ROWS> DEVICE Span span(const Axis& axis) const {
    return {(OF_ROWS ? m : n) * axis.tile.value, axis.extent};
  }

  template <Role ROLE, int DEPTH> DEVICE i64 term(const Tensors& tensors, u32 k, u32 position) const {
    return tensors.space.offset<ROLE>(tensors.k, k, position);
  }

  DEVICE u32 columns(u32 in_tile) const { return in_tile; }  // after these, none exists
};

// The next few k-tiles of an operand. Each thread of a warpgroup locates one of their terms.
template <Role ROLE, int DEPTH> struct TermWindow {
  static constexpr int K_TILES = WARPGROUP / DEPTH;
  static_assert(K_TILES > 0, "the window must hold a whole k-tile");

  u32 first_k = 1u << 31;  // far from any k-tile

  // If k lies outside, it moves there and hands this thread's offset to `keep`. Returns the window's end.
  template <class Work, class Keep>
  DEVICE u32 seek(const Work& work, const Tensors& tensors, u32 k, u32 thread, Keep keep) {
    if (k - first_k >= K_TILES) {
      first_k = k;
      keep(work.template term<ROLE, DEPTH>(tensors, k + thread / DEPTH, thread % DEPTH));
    }
    return first_k + K_TILES;
  }

  DEVICE u32 first_thread(u32 k) const { return (k - first_k) * DEPTH; }
};

// The one or two blocks, along M or N, that share their loads.
struct Cluster {
  u32 m, n;

  DEVICE u32 size() const { return m * n; }
  DEVICE u32 rank() const { return ptx::block_index() & (size() - 1); }
  DEVICE u32 index() const { return ptx::block_index() >> (size() - 1); }
  DEVICE u32 count() const { return ptx::block_count() >> (size() - 1); }
};

// The tiles go down a strip of rows before they move along N, so that those in flight share their operands in L2.
struct Rasterisation {
  Divisor tiles_per_problem, tiles_per_strip, strip_height, last_strip_height;
  u32 last_strip, columns;

  DEVICE void place(Work& work, u32 tile, const Cluster& cluster) const {
    u32 rank = cluster.rank(), strip = tiles_per_problem.take_from(tile);
    u32 column = tiles_per_strip.take_from(strip);
    u32 row = strip * strip_height.value + (strip == last_strip ? last_strip_height : strip_height).take_from(column);
    if (strip & 1) column = columns - 1 - column;  // turn round where B is still in L2
    work.m = row * cluster.m + (rank & (cluster.m - 1)), work.n = column * cluster.n + (rank & (cluster.n - 1));
    work.problem = tile;
  }
};

// Clusters take units of work in turn. The first units are whole tiles. The other tiles come in groups, whose k-tiles
// are laid end to end and cut into shares, one to a unit. For split-K a group is one tile. For stream-K it is
// several, so a share may end one tile and begin the next.
struct DenseScheduler {
  static constexpr Ragged RAGGED = Ragged::none;

  Cluster cluster;
  Rasterisation raster;
  u32 units, whole_tiles, tiles_per_group, shares_per_group;
  Divisor groups, k_tiles, short_share, long_share;
  u32 long_shares;  // these come first

  DEVICE u32 start_of(u32 share) const { return share * short_share.value + lesser(share, long_shares); }
  template <Reduction REDUCTION> DEVICE u32 share_at(u32 k) const {
    if constexpr (REDUCTION == Reduction::stock) {  // ptxas would spill from a choice between two divisions
      u32 in_long_shares = lesser(k, long_shares * long_share.value);
      return long_share.quotient(in_long_shares) + short_share.quotient(k - in_long_shares);
    }
    return k < long_shares * long_share.value ? long_share.quotient(k) : short_share.quotient(k - long_shares);
  }

  template <Reduction REDUCTION, class Visit> DEVICE void for_each(u32 unit, const Operands&, Visit visit) const {
    constexpr bool ONE_UNIT_EACH = REDUCTION == Reduction::serial;
    constexpr bool IN_PIECES = REDUCTION == Reduction::stream || REDUCTION == Reduction::stock;
#pragma unroll 1
    for (u32 done = 0; unit < units; unit = ONE_UNIT_EACH ? units : done ? unit : unit + cluster.count())
      visit(IN_PIECES ? next_piece<REDUCTION>(unit, done) : slice(unit));
  }

  // The same for a stock kernel's consumers, which have no registers to hold a piece while they multiply. The visitor
  // gets the k-tiles and a function that works the piece out again. It must call that if a unit can have several.
  template <class Visit> DEVICE void for_each_finding_pieces_late(u32 unit, Visit visit) const {
#pragma unroll 1
    for (u32 done = 0; unit < units; unit = done ? unit : unit + cluster.count()) {
      u32 ahead = done;
      Work work = next_piece<Reduction::stock>(unit, ahead);
      work.end_k -= work.first_k, work.first_k = 0;
      visit(work, [&] {
        unit = ptx::uniform(unit), done = ptx::uniform(done);  // so that the compiler cannot keep the first answer
        return next_piece<Reduction::stock>(unit, done).piece;
      });
    }
  }

  // Where all tiles are split alike, or none is. The slices of all tiles go in K's order.
  DEVICE Work slice(u32 unit) const {
    u32 share = unit, tile = groups.take_from(share);
    Piece piece{tile * cluster.size() + cluster.rank(), share, shares_per_group};
    Work work{0, 0, 0, start_of(share), start_of(share + 1), piece};
    raster.place(work, tile, cluster);
    work.ends_sum = work.end_k == k_tiles.value;
    return work;
  }

  // `done` counts the unit's k-tiles so far, and returns to 0 with its last piece.
  template <Reduction REDUCTION> DEVICE Work next_piece(u32 unit, u32& done) const {
    Work work{0, 0, 0, 0, k_tiles.value, {0, 0, 1}};
    u32 tile = unit;
    if (unit >= whole_tiles) {
      u32 share = unit - whole_tiles, group = groups.take_from(share);
      u32 at = start_of(share) + done, end = lesser(start_of(share + 1), tiles_per_group * k_tiles.value);
      u32 in_group = k_tiles.quotient(at), origin = in_group * k_tiles.value;
      work.first_k = at - origin, work.end_k = lesser(end - origin, k_tiles.value);
      done = origin + work.end_k == end ? 0 : done + work.end_k - work.first_k;

      // From one piece to the next, the share or the tile moves on, so their sum names a slot.
      u32 first_share = share_at<REDUCTION>(origin);
      u32 count = share_at<REDUCTION>(origin + k_tiles.value - 1) - first_share + 1;
      u32 slots_per_group = shares_per_group + tiles_per_group - 1;
      u32 first_slot = (group * cluster.size() + cluster.rank()) * slots_per_group + first_share + in_group;
      tile = group * tiles_per_group + in_group;
      work.piece = {tile * cluster.size() + cluster.rank(), share - first_share, count, first_slot};
      tile += whole_tiles;
    }
    raster.place(work, tile, cluster);
    work.ends_sum = work.end_k == k_tiles.value;
    return work;
  }
};

}  // namespace einfold
