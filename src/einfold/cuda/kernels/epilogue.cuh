// From sums in registers to D, coalesced for any permutation.
//
// The consumers drop a tile into shared memory, CHUNK columns at a time, in lines that run the way D is contiguous,
// and go on to the next tile. Warps of their own write the lines out meanwhile.
#pragma once
#include "ring.cuh"
#include "scheduler.cuh"

namespace einfold {

// One axis of a tile's rows. They come in the order that suits A, and are staged in the order that suits D.
struct RowDigit {
  Divisor count;
  u32 weight;
};

struct EpilogueParams {
  RingPlace chunks;
  u32 tables_at;
  u32 word_elements;  // the widest aligned run that D's strides promise
  Divisor run_words, lines_at_once;  // neighbouring threads take so many words of a line, then of the next lines,
  u32 runs_at_once;                  // and only then go further along the lines
  i64 slice_stride;  // between the partial results of split K
  RowDigit row_digits[4];
};

template <class Mainloop, class Output, int CHUNK, bool LINES_ARE_ROWS> struct Epilogue {
  using Params = EpilogueParams;
  using ElementD = typename Output::ElementD;
  using Staged = Either<Output::READS_C, typename Mainloop::Sum, ElementD>;
  static constexpr int ROWS = Mainloop::ROWS, COLUMNS = Mainloop::COLUMNS, ROW_BLOCKS = Mainloop::ROW_BLOCKS;
  static constexpr int LINE = LINES_ARE_ROWS ? CHUNK : ROWS, LINES = LINES_ARE_ROWS ? ROWS : CHUNK;
  static constexpr int PITCH = ceil_div(LINE * sizeof(Staged), 16) * 16 + 16;
  static constexpr int WIDEST = 16 / greater(sizeof(Staged), sizeof(ElementD));

  DEVICE static u32 staged_row(const Params& p, u32 row) {
    u32 rest = row, staged = 0;
    for (const RowDigit& digit : p.row_digits) staged += digit.count.take_from(rest) * digit.weight;
    return rest ? row : staged;
  }

  // Reordered rows come far apart in a line, so its 16-byte words are swizzled to spread them over the banks.
  DEVICE static u32 byte_in_line(u32 place) {
    u32 byte = place * sizeof(Staged);
    return LINES_ARE_ROWS ? byte : byte ^ (byte >> 3 & 0x70);
  }

  // The consumers' half.
  struct Stager {
    Ring chunks;
    Output output;
    u32 row_at[ROW_BLOCKS][2];

    DEVICE Stager(const Params& p, const Tensors& tensors, u32 warp) : chunks(p.chunks), output(tensors.operands, false) {
      u32 lane = ptx::thread_index() % WARP, column = Mainloop::first_column(warp) + lane % 4 * 2;
#pragma unroll
      for (int v = 0; v < ROW_BLOCKS * 2; ++v) {
        u32 row = staged_row(p, Mainloop::first_row(warp) + v / 2 * Mainloop::ROW_STEP + v % 2 * 8 + lane / 4);
        row_at[v / 2][v % 2] = LINES_ARE_ROWS ? row * PITCH + byte_in_line(column) : column * PITCH + byte_in_line(row);
      }
    }

    DEVICE void stage(const typename Mainloop::Sums& sums) {
      constexpr int BLOCKS = CHUNK / Mainloop::COLUMN_STEP;
#pragma unroll
      for (int chunk = 0; chunk < COLUMNS / CHUNK; ++chunk, chunks.advance()) {
        chunks.wait_until_empty();
#pragma unroll
        for (int v = 0; v < ROW_BLOCKS * 2; ++v) {
          char* row = chunks.data() + row_at[v / 2][v % 2];
#pragma unroll
          for (int j = 0; j < BLOCKS; ++j) {
            const auto& block = sums[v / 2][chunk * BLOCKS + j];
            put(row, j * Mainloop::COLUMN_STEP, block[v % 2 * 2], block[v % 2 * 2 + 1]);
          }
        }
        arrive_as_warp(chunks.full());
      }
    }

    template <class Sum> DEVICE void put(char* row, int column, Sum first, Sum second) const {
      Staged values[2];
      if constexpr (Output::READS_C) {
        values[0] = first, values[1] = second;
      } else {
        auto pair = convert_pair<Staged>(output.scaled(first), output.scaled(second));
        values[0] = pair.at[0], values[1] = pair.at[1];
      }
      if constexpr (LINES_ARE_ROWS && sizeof(Staged) < 16) {
        *reinterpret_cast<Word<Staged, 2>*>(row + column * sizeof(Staged)) = {{values[0], values[1]}};
      } else {
        constexpr int NEXT_COLUMN = LINES_ARE_ROWS ? sizeof(Staged) : PITCH;
        for (int v = 0; v < 2; ++v) *reinterpret_cast<Staged*>(row + (column + v) * NEXT_COLUMN) = values[v];
      }
    }
  };

  // The storing warps' half.
  template <int THREADS> struct Storer {
    static constexpr int ROWS_PER_THREAD = ceil_div(ROWS, THREADS), COLUMNS_PER_THREAD = ceil_div(COLUMNS, THREADS);

    const Params& p;
    const Tensors& tensors;
    Ring chunks;
    u32 thread = ptx::thread_index() % THREADS, tabled_m = ~0u, tabled_n = ~0u;
    u32 my_rows[ROWS_PER_THREAD], first_word, first_line;

    DEVICE Storer(const Params& p, const Tensors& tensors) : p(p), tensors(tensors), chunks(p.chunks) {
      for (int i = 0; i < ROWS_PER_THREAD; ++i) my_rows[i] = staged_row(p, thread + i * THREADS);
      u32 run = thread, word_in_run = p.run_words.take_from(run);
      first_line = p.lines_at_once.take_from(run);
      first_word = run < p.runs_at_once ? run * p.run_words.value + word_in_run : LINE;
    }

    // The offsets of a tile's rows, then of its columns.
    template <Role ROLE> DEVICE i64* table() const {
      return reinterpret_cast<i64*>(chunks.shared + p.tables_at) + (ROLE == C ? ROWS + COLUMNS : 0);
    }

    template <Role ROLE> DEVICE char* locate(const Work& work) const {
      if (work.m != tabled_m) {
        i64 offsets[ROWS_PER_THREAD];
        tensors.space.locate<ROLE>(offsets, tensors.m, work.m, thread, THREADS);
        for (int i = 0; i < ROWS_PER_THREAD; ++i)
          if (thread + i * THREADS < ROWS) table<ROLE>()[my_rows[i]] = offsets[i];
      }
      if (work.n != tabled_n) {
        i64 offsets[COLUMNS_PER_THREAD];
        tensors.space.locate<ROLE>(offsets, tensors.n, work.n, thread, THREADS);
        for (int i = 0; i < COLUMNS_PER_THREAD; ++i)
          if (u32 column = thread + i * THREADS; column < COLUMNS) table<ROLE>()[ROWS + column] = offsets[i];
      }
      return tensors.operands.address[ROLE] + tensors.space.offset<ROLE>(tensors.l, work.l, 0);
    }

    DEVICE void store(const Work& work) {
      ptx::sync_team<2, THREADS>();
      char* d = locate<D>(work) + work.slice * p.slice_stride;
      const char* c = Output::READS_C ? locate<C>(work) : nullptr;
      tabled_m = work.m, tabled_n = work.n;
      ptx::sync_team<2, THREADS>();
#pragma unroll 1
      for (u32 column = 0; column < COLUMNS; column += CHUNK, chunks.advance()) {
        chunks.wait_until_full();
        drain(c, d, column);
        arrive_as_warp(chunks.empty());
      }
    }

    // A thread keeps to one place and goes down the lines.
    template <int WIDTH = lesser(WIDEST, 8)> DEVICE void drain(const char* c, char* d, u32 first_column) const {
      if constexpr (WIDTH > 1)
        if (p.word_elements < WIDTH) return drain<WIDTH / 2>(c, d, first_column);
      using Stored = Raw<WIDTH * sizeof(ElementD)>;
      constexpr int BATCH = Output::READS_C ? 2 : THREADS < WARPGROUP || sizeof(Stored) < 16 ? 8 : 4;
      u32 along = LINES_ARE_ROWS ? ROWS + first_column : 0, across = LINES_ARE_ROWS ? 0 : ROWS + first_column;
      u32 next_line = p.lines_at_once.value, next_place = p.runs_at_once * p.run_words.value * WIDTH;
      Output output(tensors.operands, tensors.conjugate[C]);

#pragma unroll 1
      for (u32 place = first_word * WIDTH; place < LINE; place += next_place) {
        i64 in_line = table<D>()[along + place];
        if (!exists(in_line)) continue;
        const char* staged = chunks.data() + byte_in_line(place);
#pragma unroll 1
        for (u32 first = first_line; first < LINES; first += BATCH * next_line) {
          Stored words[BATCH];
          i64 of_line[BATCH];
#pragma unroll
          for (int i = 0; i < BATCH; ++i) {
            u32 line = lesser<u32>(first + i * next_line, LINES - 1);
            of_line[i] = table<D>()[across + line];
            if constexpr (!Output::READS_C) {
              words[i] = *reinterpret_cast<const Stored*>(staged + line * PITCH);
            } else if (first + i * next_line < LINES && exists(of_line[i])) {
              auto sums = *reinterpret_cast<const Word<Staged, WIDTH>*>(staged + line * PITCH);
              Word<ElementD, WIDTH> results;
#pragma unroll
              for (int v = 0; v < WIDTH; ++v)
                results.at[v] = output.finish(sums.at[v], c + table<C>()[along + place + v] + table<C>()[across + line]);
              words[i] = bit_cast<Stored>(results);
            }
          }
#pragma unroll
          for (int i = 0; i < BATCH; ++i)
            ptx::store_global(d + in_line + of_line[i], words[i], (first + i * next_line < LINES) & exists(of_line[i]));
        }
      }
    }
  };
};

}  // namespace einfold
