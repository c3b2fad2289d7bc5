// The matrix product: rows, read where they lie, times a packed panel of kPanel columns.
//
// Rows come as pointers, so gathering them is free, and a BLAS call could not do that. Each result
// is summed in the same order whatever else is in the batch, so a token's bits are its own.
#pragma once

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

// out[r] (+)= sum over d < depth of rows[r][first + d] * panel[d]. `out` holds whole strips.
inline void multiply(const float* const* rows, i64 count, i64 first, i64 depth, const Line* panel,
                     Line* out, bool accumulate) {
  for (i64 top = 0; top < count; top += kStripRows, out += kStripRows) {
    const float* strip[kStripRows];
    Vec sums[kStripRows][kPanelVectors] = {};
    for (int r = 0; r < kStripRows; ++r) strip[r] = rows[std::min(top + r, count - 1)] + first;
    for (i64 d = 0; d < depth; ++d) {
#pragma GCC unroll 8
      for (int r = 0; r < kStripRows; ++r) {
        const float factor = strip[r][d];
#pragma GCC unroll 4
        for (int v = 0; v < kPanelVectors; ++v) sums[r][v] += factor * panel[d].part[v];
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kStripRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVectors; ++v) {
        out[r].part[v] = accumulate ? out[r].part[v] + sums[r][v] : sums[r][v];
      }
    }
  }
}

// panel[d] = the first `columns` elements of row(d), then zeros.
template <class Row>
void pack_rows(Line* panel, i64 depth, i64 columns, const Row& row) {
  for (i64 d = 0; d < depth; ++d) {
    const Array source = row(d);
    for (int v = 0; v < kPanelVectors; ++v) {
      panel[d].part[v] = source.load(v * kLanes, columns - v * kLanes);
    }
  }
}

// Lane l of out[i * step] = row(l)[i], for i < length. Lanes from `count` on are zero.
// `out` has room for `length` rounded up to kLanes.
template <class Row>
void pack_transposed(Vec* out, i64 step, i64 length, i64 count, const Row& row) {
  for (i64 first = 0; first < length; first += kLanes) {
    Vec square[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      square[lane] = lane < count ? row(lane).load(first, length - first) : Vec{};
    }
    transpose(square);
    for (int i = 0; i < kLanes; ++i) out[(first + i) * step] = square[i];
  }
}

// row(0 .. count) times the panel that pack(panel, first, depth) supplies piece by piece.
// The result lasts until this thread's next call.
template <class Row, class Pack>
const Line* product(i64 count, i64 depth, const Row& row, const Pack& pack) {
  thread_local Scratch<Line> panel_memory, out_memory;
  thread_local Scratch<const float*> row_memory;
  Line* panel = panel_memory.take(kMaxDepth);
  Line* out = out_memory.take(whole_strips(count));
  const float** rows = row_memory.take(count);
  for (i64 r = 0; r < count; ++r) rows[r] = row(r);
  for (i64 first = 0; first < depth; first += kMaxDepth) {
    const i64 piece = std::min(kMaxDepth, depth - first);
    pack(panel, first, piece);
    multiply(rows, count, first, piece, panel, out, first > 0);
  }
  return out;
}
