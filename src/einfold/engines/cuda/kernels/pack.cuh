// The kernel that copies a tensor (A) to another layout (D), perhaps in another form.
//
// A block reads a tile along X, where the source is contiguous, and writes it along X or Y, where the copy is.
#pragma once
#include "index.cuh"

namespace einfold {

// A form turns an element into one Target in each of PLANES copies, and may find it unfit for that.
template <class Source_, class Target_> struct Converted {
  using Source = Source_;
  using Target = Target_;
  static constexpr int PLANES = 1;

  DEVICE static bool turn(Source x, Target (&planes)[1], const Operands&) {
    planes[0] = convert<Target>(x);
    return true;
  }
};

// An f32 as the sum of three bf16, largest first. A c64 has PARTS planes of each piece: (re, im) or (-im, re, im).
template <int PARTS> struct Pieces {
  using Source = Either<PARTS == 1, float, Complex<float>>;
  using Target = bf16;
  static constexpr int PLANES = 3 * PARTS;

  // Below 2^-100 the last piece may lose bits, and above 2^60 the pieces' products may overflow with opposite signs.
  DEVICE static bool split(float x, bf16* planes) {
    u32 magnitude = bit_cast<u32>(x) & 0x7fffffff;
    for (int piece = 0; piece < 3; ++piece) x -= widen(planes[piece * PARTS] = convert<bf16>(x));
    return magnitude == 0 || magnitude - (27u << 23) <= 160u << 23;
  }

  DEVICE static bool turn(Source x, bf16 (&planes)[PLANES], const Operands& operands) {
    if constexpr (PARTS == 1) {
      return split(x, planes);
    } else {
      x = conjugate_if(operands.is_conjugated(A), x);
      bool fit = split(x.re, planes + PARTS - 2) & split(x.im, planes + PARTS - 1);
      if constexpr (PARTS == 3)
        for (int plane = 0; plane < PLANES; plane += 3) planes[plane].bits = planes[plane + 2].bits ^ 0x8000;
      return fit;
    }
  }
};

// The ends of the copy's lines, from their last elements up to a whole vector. All but `count` are in bytes.
struct Tails {
  i64 start, pitch;
  u32 count, length;
};

struct PackParams {
  Operands operands;  // C is a flag, set to 1 if any element is unfit
  Group x, y;
  Divisor strip_width, y_tiles;  // blocks cross a strip of X, go down Y, and then take the next strip
  u32 reads_vectors, writes_vectors, writes_along_y;  // a vector is 16 bytes; otherwise elements move one by one
  i64 plane_stride;
  Tails tails;
  IndexSpace<3, 48> space;
};

template <class Form, int X, int Y> struct Pack {
  using Params = PackParams;
  using Source = typename Form::Source;
  using Target = typename Form::Target;
  static constexpr int THREADS = 256, BLOCKS_PER_SM = Form::PLANES > 3 ? 3 : 4;
  static constexpr int SOURCE_VECTOR = 16 / sizeof(Source), TARGET_VECTOR = 16 / sizeof(Target);

  struct Shared {
    Vector<Source, SOURCE_VECTOR> tile[Y][X / SOURCE_VECTOR];
    i64 from[X + Y], to[X + Y];

    // Swizzled so that both a row of vectors and a column of elements spread over the banks.
    template <int WIDTH> DEVICE Raw<WIDTH * sizeof(Source)>& at(u32 x, u32 y) {
      u32 vector = x / SOURCE_VECTOR, twist = (y / TARGET_VECTOR ^ vector / 8) % 8;
      return reinterpret_cast<Raw<WIDTH * sizeof(Source)>&>(tile[y][vector ^ twist].at[x % SOURCE_VECTOR]);
    }
  };

  template <int WIDTH> DEVICE static void read(const Params& p, Shared& shared) {
    using Moved = Raw<WIDTH * sizeof(Source)>;
    constexpr int PER_LINE = X / WIDTH, LINES_AT_ONCE = THREADS / PER_LINE, BATCH = lesser(Y / LINES_AT_ONCE, 16);
    u32 x = ptx::thread_index() % PER_LINE * WIDTH;
#pragma unroll 1
    for (u32 y = ptx::thread_index() / PER_LINE; y < Y; y += BATCH * LINES_AT_ONCE) {
      Moved vectors[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        i64 offset = shared.from[x] + shared.from[X + y + i * LINES_AT_ONCE];
        if (exists(offset)) vectors[i] = *reinterpret_cast<const Moved*>(p.operands.address[A] + offset);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) shared.template at<WIDTH>(x, y + i * LINES_AT_ONCE) = vectors[i];
    }
  }

  template <int WIDTH, bool ALONG_Y> DEVICE static void write(const Params& p, Shared& shared) {
    constexpr int PER_LINE = X / WIDTH, AT_ONCE = ALONG_Y ? 1 : lesser(WIDTH, SOURCE_VECTOR);
    bool fit = true;
#pragma unroll(Form::PLANES > 1 || WIDTH > 8 ? 1 : 4)
    for (u32 i = ptx::thread_index(); i < X * Y / WIDTH; i += THREADS) {
      u32 place = i % PER_LINE * WIDTH, line = i / PER_LINE;
      u32 x = ALONG_Y ? line % X : place, y = ALONG_Y ? line / X * X + place : line;
      Vector<Target, WIDTH> vectors[Form::PLANES];
#pragma unroll
      for (int first = 0; first < WIDTH; first += AT_ONCE) {
        auto raw = ALONG_Y ? shared.template at<AT_ONCE>(x, y + first) : shared.template at<AT_ONCE>(x + first, y);
        auto some = bit_cast<Vector<Source, AT_ONCE>>(raw);
#pragma unroll
        for (int v = 0; v < AT_ONCE; ++v) {
          Target planes[Form::PLANES];
          fit &= Form::turn(some.at[v], planes, p.operands);
          for (int plane = 0; plane < Form::PLANES; ++plane) vectors[plane].at[first + v] = planes[plane];
        }
      }
      i64 offset = shared.to[x] + shared.to[X + y];
#pragma unroll
      for (int plane = 0; plane < Form::PLANES; ++plane)
        ptx::store_global(p.operands.address[D] + offset + plane * p.plane_stride,
                          bit_cast<Raw<WIDTH * sizeof(Target)>>(vectors[plane]), exists(offset));
    }
    if (!fit) *reinterpret_cast<u32*>(p.operands.address[C]) = 1;
  }

  // Zeroes the padding, so that a gather of vectors reads nothing unset. Vector stores have already written it.
  DEVICE static void clear_tails(const Params& p) {
#pragma unroll 1
    for (u64 line = u64(ptx::block_index()) * THREADS + ptx::thread_index(); line < p.tails.count;
         line += u64(ptx::block_count()) * THREADS) {
      char* tail = p.operands.address[D] + p.tails.start + line * p.tails.pitch;
#pragma unroll 1
      for (u32 byte = 0; byte < p.tails.length; byte += sizeof(Target))
        *reinterpret_cast<Raw<sizeof(Target)>*>(tail + byte) = {};
    }
  }

  DEVICE static void run(const Params& p) {
    Shared& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
    u32 thread = ptx::thread_index(), strip = ptx::block_index(), in_strip = p.strip_width.take_from(strip);
    u32 y_tile = p.y_tiles.take_from(strip), x_tile = strip * p.strip_width.value + in_strip;
    if (thread < X + Y) {
      Group group = thread < X ? p.x : p.y;
      u32 tile = thread < X ? x_tile : y_tile, position = thread < X ? thread : thread - X;
      shared.from[thread] = p.space.offset<A>(group, tile, position);
      shared.to[thread] = p.space.offset<D>(group, tile, position);
    }
    ptx::sync_block();
    if (!p.operands.wait_for_turn()) return;
    p.reads_vectors ? read<SOURCE_VECTOR>(p, shared) : read<1>(p, shared);
    ptx::sync_block();
    if (p.writes_along_y) p.writes_vectors ? write<TARGET_VECTOR, true>(p, shared) : write<1, true>(p, shared);
    else p.writes_vectors ? write<TARGET_VECTOR, false>(p, shared) : write<1, false>(p, shared);
    if constexpr (Form::PLANES == 1) clear_tails(p);
  }
};

}  // namespace einfold
