// The two ways in which a panel's columns may lie in memory, and how each is packed.
#pragma once

#include "product.h"

// Lane l of out(i) = load(l, i)[0], for i < length, where load(l, i) is a vector from i on.
// Lanes from `count` on are zero. `out` has room for `length` rounded up to kLanes.
template <class Out, class Load>
INLINE void transpose_into(const Out& out, i64 length, i64 count, const Load& load) {
  for (i64 first = 0; first < length; first += kLanes) {
    Vec square[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) square[lane] = lane < count ? load(lane, first) : Vec{};
    transpose(square);
    for (int i = 0; i < kLanes; ++i) out(first + i) = square[i];
  }
}

// row(d) runs across the columns, of which `columns` are left.
template <class Row>
struct Across {
  i64 depth, columns;
  Row row;

  i64 width() const { return std::min<i64>(columns, kPanel); }

  void pack(Panel& panel, i64 first, i64 count) const {
    const auto from_first = [&](i64 d) { return row(first + d); };
    for (i64 word = 0; word * kPerWord < count; ++word) {
      for (int v = 0; v < kPanelVectors; ++v) {
        panel.at(word, v) = words_across(from_first, word, count, v * kLanes, columns - v * kLanes);
      }
    }
  }

  INLINE void expect(i64 first, i64 count, Share share, Prefetches& soon) const {
    for (i64 d = share.begin(count), end = share.end(count); d < end; ++d) soon.add(row(first + d), width());
  }
};

template <class Row>
Across(i64, i64, Row) -> Across<Row>;

// Lane l of vector v is column(v, l), which runs along the depth, for l < lanes(v).
template <class Lanes, class Column>
struct Along {
  i64 depth;
  Lanes lanes;
  Column column;

  i64 width() const {
    int vectors = kPanelVectors;
    while (vectors > 1 && lanes(vectors - 1) <= 0) --vectors;
    return vectors * kLanes;
  }

  void pack(Panel& panel, i64 first, i64 count) const {
    const i64 words = count / kPerWord;
    for (int v = 0; v < kPanelVectors; ++v) {
      transpose_into([&](i64 word) -> Vec& { return panel.at(word, v); }, words, lanes(v), [&](i64 lane, i64 word) {
        return words_along(column(v, lane) + first).load(word, words - word);
      });
    }
  }

  INLINE void expect(i64 first, i64 count, Share share, Prefetches& soon) const {
    for (i64 c = share.begin(kPanel), end = share.end(kPanel); c < end; ++c) {
      if (c % kLanes < lanes(c / kLanes)) soon.add(column(c / kLanes, c % kLanes) + first, count);
    }
  }

  // Lane l is the dot product of `row` with column(v, l).
  INLINE Vec dot_products(Array row, int v) const {
    const Dtype dtype = column(0, 0).dtype;
    return dtype == kFloat32 ? dot_products<kFloat32>(row, v) : dtype == kBFloat16 ? dot_products<kBFloat16>(row, v) : dot_products<kFloat16>(row, v);
  }

  template <Dtype Type>
  INLINE Vec dot_products(Array row, int v) const {
    const void* starts[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) starts[lane] = column(v, std::min<i64>(lane, lanes(v) - 1)).data;
    Vec sums[kLanes] = {};
    const auto add = [&](i64 first, i64 left) __attribute__((always_inline)) {
      const Vec values = Array(row.data, kOperand).load(first, left);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += values * Array(starts[lane], Type).load(first, left);
    };
    const i64 whole = depth / kLanes * kLanes;
    for (i64 first = 0; first < whole; first += kLanes) add(first, kLanes);
    if (whole < depth) add(whole, depth - whole);
    transpose(sums);
    for (int lane = 1; lane < kLanes; ++lane) sums[0] += sums[lane];
    return sums[0];
  }
};

template <class Lanes, class Column>
Along(i64, Lanes, Column) -> Along<Lanes, Column>;

// The same as `product`. With few rows, packing would cost more than multiplying, so the weights
// are read where they lie; that sums in another order.
template <class Row, class Weights, class Finish>
void unpacked_product(i64 count, const Row& row, const Weights& weights, const Finish& finish) {
  thread_local Scratch<Line> memory;
  Line* out = memory.take(count);
  for (int v = 0; v < kPanelVectors; ++v) {
    for (i64 r = 0; r < count; ++r) out[r].part[v] = weights.lanes(v) > 0 ? weights.dot_products(row(r), v) : Vec{};
  }
  for (i64 r = 0; r < count; ++r) finish(r, out[r]);
}
