// The matrix product: rows, read where they lie, times a packed panel of kPanel columns.
//
// Rows come as pointers, so gathering them is free, and a BLAS call could not do that. Each result
// is summed in the same order whatever else is in the batch, so a token's bits are its own.
#pragma once

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#include "simd.h"
#include "threads.h"

constexpr int kStripRows = 6;
constexpr int kPanel = kLanes * kPanelVectors;
// A packed panel of this depth stays in the L2 cache.
constexpr i64 kMaxDepth = 512;

// One row of a panel or of a result.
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

// The columns of a panel that one pass over the rows computes.
struct __attribute__((may_alias)) Tile {
  Vec part[kTileVectors];
};

template <int Rows>
INLINE void multiply_strip(const float* const* rows, i64 first, i64 depth, const Tile* tile, Line* out,
                           int left, bool accumulate) {
  const float* strip[Rows];
  Vec sums[Rows][kTileVectors] = {};
  for (int r = 0; r < Rows; ++r) strip[r] = rows[r] + first;
  for (i64 d = 0; d < depth; ++d) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const float factor = strip[r][d];
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) sums[r][v] = multiply_add(sums[r][v], factor, tile[d].part[v]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
      Vec& result = out[r].part[left + v];
      result = accumulate ? result + sums[r][v] : sums[r][v];
    }
  }
}

// out[r] (+)= sum over d < depth of rows[r][first + d] * panel[d], in words. The last rows take
// lower strips, so that an expert's tail costs only its own rows. Past `columns`, `out` is anything.
inline void multiply(const float* const* rows, i64 count, i64 first, i64 depth, const Line* panel,
                     Line* out, bool accumulate, i64 columns = kPanel) {
  thread_local Scratch<Tile> tile_memory;
  for (int left = 0; left < kPanelVectors && left * kLanes < columns; left += kTileVectors) {
    const Tile* tile = reinterpret_cast<const Tile*>(panel);
    if constexpr (kTileVectors < kPanelVectors) {  // in one piece, it stays in the L1 cache
      Tile* copy = tile_memory.take(depth);
      for (i64 d = 0; d < depth; ++d) {
        for (int v = 0; v < kTileVectors; ++v) copy[d].part[v] = panel[d].part[left + v];
      }
      tile = copy;
    }
    i64 top = 0;
    for (; top + kStripRows <= count; top += kStripRows) {
      multiply_strip<kStripRows>(rows + top, first, depth, tile, out + top, left, accumulate);
    }
    for (; top + 4 <= count; top += 4) multiply_strip<4>(rows + top, first, depth, tile, out + top, left, accumulate);
    for (; top + 2 <= count; top += 2) multiply_strip<2>(rows + top, first, depth, tile, out + top, left, accumulate);
    if (top < count) multiply_strip<1>(rows + top, first, depth, tile, out + top, left, accumulate);
  }
}

// panel = the first `columns` elements of each row(d), then zeros.
template <class Row>
void pack_rows(Line* panel, i64 depth, i64 columns, const Row& row) {
  for (i64 word = 0; word * kPerWord < depth; ++word) {
    for (int v = 0; v < kPanelVectors; ++v) {
      panel[word].part[v] = words_across(row, word, depth, v * kLanes, columns - v * kLanes);
    }
  }
}

// Lane l of out[i * step] = load(l, i)[0], for i < length, where load(l, i) is a vector from i on.
// Lanes from `count` on are zero. `out` has room for `length` rounded up to kLanes.
template <class Load>
INLINE void transpose_into(Vec* out, i64 step, i64 length, i64 count, const Load& load) {
  for (i64 first = 0; first < length; first += kLanes) {
    Vec square[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) square[lane] = lane < count ? load(lane, first) : Vec{};
    transpose(square);
    for (int i = 0; i < kLanes; ++i) out[(first + i) * step] = square[i];
  }
}

// The same for `count` rows whose `depth` elements run along the depth.
template <class Row>
void pack_transposed(Vec* out, i64 step, i64 depth, i64 count, const Row& row) {
  const i64 words = depth / kPerWord;
  transpose_into(out, step, words, count,
                 [&](i64 lane, i64 first) { return words_along(row(lane)).load(first, words - first); });
}

// row(0 .. count) times the panel that pack(panel, first, depth) supplies piece by piece.
// The result lasts until this thread's next call.
template <class Row, class Pack>
const Line* product(i64 count, i64 depth, const Row& row, const Pack& pack, i64 columns = kPanel) {
  thread_local Scratch<Line> panel_memory, out_memory;
  thread_local Scratch<const float*> row_memory;
  Line* panel = panel_memory.take(kMaxDepth);
  Line* out = out_memory.take(whole_strips(count));
  const float** rows = row_memory.take(count);
  for (i64 r = 0; r < count; ++r) rows[r] = static_cast<const float*>(Array(row(r)).data);
  for (i64 first = 0; first < depth; first += kMaxDepth * kPerWord) {
    const i64 piece = std::min(kMaxDepth * kPerWord, depth - first);
    pack(panel, first, piece);
    multiply(rows, count, first / kPerWord, piece / kPerWord, panel, out, first > 0, columns);
  }
  return out;
}

// Lane l is the dot product of `row` with weight(l), for l < count.
template <Dtype WeightType, class Weight>
INLINE Vec dot_products(Array row, i64 depth, i64 count, const Weight& weight) {
  const void* starts[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) starts[lane] = weight(std::min<i64>(lane, count - 1)).data;
  Vec sums[kLanes] = {};
  const auto add = [&](i64 first, i64 left) __attribute__((always_inline)) {
    const Vec values = Array(row.data, kOperand).load(first, left);
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += values * Array(starts[lane], WeightType).load(first, left);
  };
  const i64 whole = depth / kLanes * kLanes;
  for (i64 first = 0; first < whole; first += kLanes) add(first, kLanes);
  if (whole < depth) add(whole, depth - whole);
  transpose(sums);
  for (int lane = 1; lane < kLanes; ++lane) sums[0] += sums[lane];
  return sums[0];
}

// The same as `product`, where lane l of the panel's vector v is the row weight(v, l) of a matrix,
// for l < lanes(v). With `few` rows, packing would cost more than multiplying, so the weights are
// read where they lie; that sums in another order.
template <class Row, class Lanes, class Weight>
const Line* product_transposed(bool few, i64 count, i64 depth, const Row& row, const Lanes& lanes,
                               const Weight& weight) {
  if (!few) {
    return product(count, depth, row, [&](Line* panel, i64 first, i64 piece) {
      for (int v = 0; v < kPanelVectors; ++v) {
        pack_transposed(&panel->part[v], kPanelVectors, piece, lanes(v), [&](i64 l) { return weight(v, l) + first; });
      }
    });
  }
  thread_local Scratch<Line> out_memory;
  Line* out = out_memory.take(count);
  const Dtype dtype = weight(0, 0).dtype;
  for (int v = 0; v < kPanelVectors; ++v) {
    const auto of_lane = [&](i64 l) { return weight(v, l); };
    for (i64 r = 0; r < count; ++r) {
      out[r].part[v] = lanes(v) <= 0        ? Vec{}
                       : dtype == kFloat32  ? dot_products<kFloat32>(row(r), depth, lanes(v), of_lane)
                       : dtype == kBFloat16 ? dot_products<kBFloat16>(row(r), depth, lanes(v), of_lane)
                                            : dot_products<kFloat16>(row(r), depth, lanes(v), of_lane);
    }
  }
  return out;
}
