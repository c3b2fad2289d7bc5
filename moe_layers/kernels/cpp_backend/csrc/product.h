// The matrix product: rows, read where they lie, times a packed panel of kPanel columns.
//
// Rows come as pointers, so gathering them is free, and a BLAS call could not do that. Each result
// is summed in the same order whatever else is in the batch, so a token's bits are its own.
#pragma once

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#include "prefetch.h"
#include "simd.h"
#include "threads.h"

constexpr int kStripRows = 6;
constexpr int kPanel = kLanes * kPanelVectors;
// A packed panel of this depth stays in the L2 cache.
constexpr i64 kMaxDepth = 512;

// One row of a result.
struct Line {
  Vec part[kPanelVectors];
};

INLINE void store_line(Array to, const Line& line, i64 columns) {
  for (int v = 0; v < kPanelVectors; ++v) to.store(v * kLanes, line.part[v], columns - v * kLanes);
}

INLINE i64 whole_strips(i64 rows) { return ceil_div(rows, kStripRows) * kStripRows; }

// An operand's 32-bit word holds one fp32 number, or two bf16 numbers that follow each other along
// the depth. Words travel as floats, which nothing but `multiply_add` computes with.
#if defined(MOE_BF16_PAIRS)
constexpr int kPerWord = 2;
constexpr Dtype kOperand = kBFloat16;
INLINE Vec multiply_add(Vec sum, float word, Vec words) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(word), (__m512bh)words);
#else  // what that instruction does, so that any CPU can test the rest
  uint32_t pair;
  std::memcpy(&pair, &word, sizeof pair);
  const Bits left = Bits{} + pair, right = (Bits)words;
  return sum + (Vec)(left & 0xFFFF0000) * (Vec)(right & 0xFFFF0000) + (Vec)(left << 16) * (Vec)(right << 16);
#endif
}
#else
constexpr int kPerWord = 1;
constexpr Dtype kOperand = kFloat32;
INLINE Vec multiply_add(Vec sum, float word, Vec words) { return sum + word * words; }
#endif

// The words of a row whose elements run along the depth.
INLINE Array words_along(Array row) { return kPerWord == 1 ? row : Array(row.data); }

// Word number `word` of each column, where row(d) runs across the columns, for d < depth.
template <class Row>
INLINE Vec words_across(const Row& row, i64 word, i64 depth, i64 column, i64 count) {
  const Vec first = row(word * kPerWord).load(column, count);
  if (kPerWord == 1) return first;
  const Vec second = 2 * word + 1 < depth ? row(2 * word + 1).load(column, count) : Vec{};
  return (Vec)((Bits)first >> 16 | (Bits)second);
}

// Each tile of columns lies in one piece, and is what one pass over a strip of rows multiplies by.
struct Panel {
  using Tile = Vec[kTileVectors];
  Tile tiles[kPanelVectors / kTileVectors][kMaxDepth + 1];  // odd, to spread over the cache's sets
  Vec& at(i64 word, int v) { return tiles[v / kTileVectors][word][v % kTileVectors]; }
};

template <int Rows>
INLINE void multiply_tile(const float* const* rows, i64 first, i64 depth, const Panel::Tile* tile, Line* out,
                          int left, bool accumulate, Prefetches& soon) {
  const float* strip[Rows];
  Vec sums[Rows][kTileVectors] = {};
  for (int r = 0; r < Rows; ++r) strip[r] = rows[r] + first;
  const auto step = [&](i64 d) __attribute__((always_inline)) {
    // The panel comes from the L2 cache. A step of several lines outruns the processor's prefetcher.
    for (size_t at = 0; sizeof(Panel::Tile) > 64 && at < sizeof(Panel::Tile); at += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(tile + d) + 1024 + at);
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const float factor = strip[r][d];
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) sums[r][v] = multiply_add(sums[r][v], factor, tile[d][v]);
    }
  };
  // A line is requested for each so many multiplications, however wide the vectors are.
  constexpr int kSteps = 128 / (kTileVectors * kLanes);
  i64 d = 0;
  for (; d + kSteps <= depth; d += kSteps) {
    soon.request();
#pragma GCC unroll 16
    for (int i = 0; i < kSteps; ++i) step(d + i);
  }
  for (; d < depth; ++d) step(d);
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
      Vec& result = out[r].part[left + v];
      result = accumulate ? result + sums[r][v] : sums[r][v];
    }
  }
}

// out[r] (+)= sum over d < depth of rows[r][first + d] * panel[d], in words. Lower strips take the
// last rows, so that an expert's tail costs only its own rows. Past `columns`, `out` is anything.
template <int Rows = kStripRows>
__attribute__((noinline)) void multiply(const float* const* rows, i64 count, i64 first, i64 depth,
                                        const Panel& panel, i64 columns, Line* out, bool accumulate,
                                        Prefetches& soon) {
  for (; count >= Rows; count -= Rows, rows += Rows, out += Rows) {
    for (int left = 0; left < kPanelVectors && left * kLanes < columns; left += kTileVectors) {
      multiply_tile<Rows>(rows, first, depth, panel.tiles[left / kTileVectors], out, left, accumulate, soon);
    }
  }
  if constexpr (Rows > 1) {
    if (count) multiply<std::max(Rows - 2, 1)>(rows, count, first, depth, panel, columns, out, accumulate, soon);
  }
}

// One piece of a product's depth, strip by strip. `sums` carries the results from piece to piece.
// The last piece gives them to finish(r, line) while they are in the L1 cache, and has fetched what
// touch(r, soon) said that would need. Meanwhile ahead(share, soon) names what the next piece packs.
struct Piece {
  i64 first, depth;
  bool is_first, is_last;
};

template <class Ahead, class Touch, class Finish>
void multiply_piece(const float* const* rows, i64 count, const Piece& piece, const Panel& panel, i64 columns,
                    Line* sums, const Ahead& ahead, const Touch& touch, const Finish& finish) {
  Prefetches soon;
  for (i64 top = 0; top < count; top += kStripRows) {
    const i64 bottom = std::min(top + kStripRows, count);
    Line* out = piece.is_first && piece.is_last ? sums : sums + top;
    soon.clear();
    for (i64 r = top; piece.is_last && r < bottom; ++r) touch(r, soon);
    ahead(Share{top, bottom, count}, soon);
    // The processor follows a row by itself, once it has begun.
    for (i64 r = bottom; r < std::min(bottom + kStripRows, count); ++r) soon.add(rows[r] + piece.first, std::min<i64>(piece.depth, 128));
    multiply(rows + top, bottom - top, piece.first, piece.depth, panel, columns, out, !piece.is_first, soon);
    for (i64 r = top; piece.is_last && r < bottom; ++r) finish(r, out[r - top]);
  }
}

// row(0 .. count) times `weights`, one of the kinds in panels.h. `next` is what follows them.
template <class Row, class Weights, class Touch, class Finish>
void product(i64 count, const Row& row, const Weights& weights, const Weights& next, const Touch& touch,
             const Finish& finish) {
  constexpr i64 kStep = kMaxDepth * kPerWord;
  thread_local Scratch<Panel> panel_memory;
  thread_local Scratch<Line> sum_memory;
  thread_local Scratch<const float*> row_memory;
  Panel& panel = *panel_memory.take(1);
  const float** rows = row_memory.take(count);
  for (i64 r = 0; r < count; ++r) rows[r] = static_cast<const float*>(Array(row(r)).data);
  for (i64 first = 0; first < weights.depth; first += kStep) {
    const i64 depth = std::min(kStep, weights.depth - first);
    const Piece piece{first / kPerWord, depth / kPerWord, first == 0, first + depth == weights.depth};
    const Weights& coming = piece.is_last ? next : weights;
    const i64 start = piece.is_last ? 0 : first + depth;
    weights.pack(panel, first, depth);
    multiply_piece(
        rows, count, piece, panel, weights.width(), sum_memory.take(count),
        [&](Share share, Prefetches& soon) { coming.expect(start, std::min(kStep, coming.depth - start), share, soon); },
        touch, finish);
  }
}
