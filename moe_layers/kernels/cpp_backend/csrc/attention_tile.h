// Some queries against some keys, forward and backward. All arithmetic is fp32.
//
// Scores are held transposed, a query in each lane. So the softmax needs no sums across lanes, and
// keys and values are multiplied as they lie. A query's bits do not depend on the others in its tile.
#pragma once

#include <cmath>

#include "activations.h"
#include "prefetch.h"
#include "threads.h"

constexpr i64 kQueries = 64, kKeys = 128, kMaxDim = 256;  // the most in a tile
constexpr float kHidden = -INFINITY;

// The fields of the next structs are in the order in which attention.py passes them.
struct Strided {
  const void* data;
  i64 batch, head, row, column;
};

struct LogSum {
  float peak, rest;
};

struct Problem {
  i64 threads;
  Dtype dtype;
  i64 batch, heads, heads_per_key, queries, keys, dim, value_dim, block, causal, window, first_tokens;
  i64 dropout_threshold;
  double dropout_scale, scale, softcap;
  Strided q, k, v, bias;
  const bool* padding;
  const uint32_t* dropout_keys;
  void* out;
  LogSum* lse;
  // Null in the forward pass. The last two are sums, whose rows are padded to 16 numbers.
  const void* grad;
  void* grad_q;
  float *grad_k, *grad_v;

  i64 key_heads() const { return heads / heads_per_key; }
  i64 query_row(i64 sequence, i64 head, i64 query) const { return (sequence * heads + head) * queries + query; }
  Array vector(const Strided& of, i64 sequence, i64 head, i64 row) const {
    return Array(of.data, dtype) + (sequence * of.batch + head * of.head + row * of.row);
  }
  Array like_out(const void* data, i64 row) const { return Array(data, dtype) + row * value_dim; }
  Vec* key_sums(float* of, i64 width, i64 sequence, i64 key_head, i64 key) const {
    return reinterpret_cast<Vec*>(of + ((sequence * key_heads() + key_head) * keys + key) * ceil_div(width, 16) * 16);
  }
  bool is_padding(i64 sequence, i64 key) const { return padding && padding[sequence * keys + key]; }

  // grad . output, which the softmax's gradient subtracts.
  float delta(i64 row) const {
    Vec sum{};
    for (i64 d = 0; d < value_dim; d += kLanes) {
      sum += like_out(grad, row).load(d, value_dim - d) * like_out(out, row).load(d, value_dim - d);
    }
    return sum_lanes(sum);
  }
};

using Soon = PrefetchList<4096>;

INLINE i64 vectors_of(i64 numbers) { return ceil_div(numbers, kLanes); }

INLINE void store_row(Array to, const Vec* row, i64 width, float factor) {
  for (i64 d = 0; d < width; d += kLanes) to.store(d, row[d / kLanes] * factor, width - d);
}

// The left operand of a matmul, at any strides.
struct Numbers {
  const float* data;
  i64 row, step;
};

// Rows that lie close together, at an odd stride that spreads them over the cache's sets.
template <i64 MostRows, i64 MostColumns>
struct Matrix {
  Vec values[MostRows * (MostColumns / kLanes + 1)];
  i64 stride;

  void set_width(i64 columns) { stride = vectors_of(columns) | 1; }
  INLINE Vec* operator[](i64 row) { return values + row * stride; }
  Numbers numbers() const { return {reinterpret_cast<const float*>(values), stride * kLanes, 1}; }
  Numbers transposed() const { return {reinterpret_cast<const float*>(values), 1, stride * kLanes}; }

  INLINE void copy_row(i64 row, Array from, i64 width) {
    Vec* to = (*this)[row];
    for (i64 d = 0; d < width; d += kLanes) *to++ = from.load(d, width - d);
  }

  // Its columns become the `count` rows of `from`, and zeros after them.
  template <class From>
  void transpose_from(From& from, i64 count, i64 width) {
    set_width(count);
    for (i64 v = 0; v < vectors_of(count); ++v) {
      for (i64 d = 0; d < vectors_of(width); ++d) {
        Vec square[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) square[lane] = v * kLanes + lane < count ? from[v * kLanes + lane][d] : Vec{};
        transpose(square);
        for (int lane = 0; lane < kLanes; ++lane) (*this)[d * kLanes + lane][v] = square[lane];
      }
    }
  }
};

// out[r] = left[r] @ right, plus kept[r] * out[r] if `kept` is not null.
struct Matmul {
  Numbers left;
  const Vec* right;
  i64 right_stride, depth;
  Vec* const* out;
  const float* kept;

  void run(i64 rows, i64 columns, Soon& soon) const { from_vector<kTileVectors>(rows, 0, vectors_of(columns), soon); }

 private:
  template <int Vectors>
  void from_vector(i64 rows, i64 first, i64 end, Soon& soon) const {
    constexpr int kRows = Vectors == kTileVectors ? 6 : 8;
    for (; first + Vectors <= end; first += Vectors) {
      i64 top = 0;
      for (; top + kRows <= rows && rows - top != kRows + 2; top += kRows) strip<kRows, Vectors>(top, first, soon);
      for (; top + 4 <= rows; top += 4) strip<4, Vectors>(top, first, soon);
      for (; top < rows; ++top) strip<1, Vectors>(top, first, soon);
    }
    if constexpr (Vectors > 1) from_vector<Vectors / 2>(rows, first, end, soon);
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) void strip(i64 top, i64 first, Soon& soon) const {
    Vec sums[Rows][Vectors] = {};
    const i64 row = left.row, step = left.step, stride = right_stride;
    const float* factors = left.data + top * row;
    const Vec* line = right + first;
    const auto add = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const float factor = factors[r * row];
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * line[v];
      }
      factors += step, line += stride;
    };
    constexpr int kSteps = kLanes == 16 ? 2 : 4;  // between two requests
    i64 steps = depth;
    for (; steps >= kSteps; steps -= kSteps) {
      soon.request();
#pragma GCC unroll 4
      for (int i = 0; i < kSteps; ++i) add();
    }
    for (; steps; --steps) add();
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      Vec* to = out[top + r] + first;
      const float share = kept ? kept[top + r] : 0;
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) to[v] = kept ? to[v] * share + sums[r][v] : sums[r][v];
    }
  }
};

// One number for each query of a tile.
template <class Number, class Lanes>
union PerQuery {
  Number each[kQueries];
  Lanes vector[kQueries / kLanes];
};

// Queries of one key head, in rising positions. Call `start`, `add` for each, and `finish`.
struct Queries {
  i64 count;
  Matrix<kQueries, kMaxDim> q, grad;
  Matrix<kMaxDim, kQueries> q_columns, grad_columns;
  PerQuery<int32_t, Ints> position;
  PerQuery<uint32_t, Bits> dropout_key;
  // Forward: the highest score so far, and the sum of the weights. Backward: a `LogSum`.
  PerQuery<float, Vec> peak, rest, delta;
  const float* bias[kQueries];
  Vec* totals[kQueries];  // where the output, or the gradient of q, is summed

  void start(const Problem& p) { count = 0, q.set_width(p.dim), grad.set_width(p.value_dim); }

  INLINE void add(const Problem& p, i64 sequence, i64 head, i64 query, i64 at, LogSum state, float own_delta, Vec* total) {
    const i64 row = p.query_row(sequence, head, query), r = count++;
    q.copy_row(r, p.vector(p.q, sequence, head, query), p.dim);
    if (p.grad) grad.copy_row(r, p.like_out(p.grad, row), p.value_dim);
    position.each[r] = at, peak.each[r] = state.peak, rest.each[r] = state.rest, delta.each[r] = own_delta;
    totals[r] = total;
    if (p.dropout_keys) dropout_key.each[r] = p.dropout_keys[row];
    if (p.bias.data) {
      bias[r] = static_cast<const float*>(p.bias.data) + sequence * p.bias.batch + head * p.bias.head + query * p.bias.row;
    }
  }

  void finish(const Problem& p) {
    q_columns.transpose_from(q, count, p.dim);
    if (p.grad) grad_columns.transpose_from(grad, count, p.value_dim);
    // The spare lanes are never read back. This keeps slow numbers, such as subnormals, out of them.
    for (i64 r = count; r % kLanes; ++r) peak.each[r] = rest.each[r] = delta.each[r] = 0;
  }

  static void expect(const Problem& p, i64 sequence, i64 head, i64 query, Soon& soon) {
    soon.add(p.vector(p.q, sequence, head, query), p.dim);
    if (p.grad) soon.add(p.like_out(p.grad, p.query_row(sequence, head, query)), p.value_dim);
  }
};

// Keys of one head and one document, in rising positions, without padding.
struct Keys {
  i64 count;
  Matrix<kKeys, kMaxDim> k, v;
  int32_t position[kKeys];
  int32_t first_viewer[kKeys], last_viewer[kKeys];  // the positions of the queries that see it
  Vec *grad_k[kKeys], *grad_v[kKeys];

  void load(const Problem& p, i64 sequence, i64 head, i64 document_start, const int32_t* positions, i64 size) {
    count = size, k.set_width(p.dim), v.set_width(p.value_dim);
    for (i64 j = 0; j < count; ++j) {
      const i64 at = position[j] = positions[j];
      const i64 reach = p.window && at - document_start >= p.first_tokens ? p.window - 1 : p.keys;
      first_viewer[j] = p.causal ? at : std::max<i64>(at - reach, 0);
      last_viewer[j] = std::min(at + reach, p.keys);
      k.copy_row(j, p.vector(p.k, sequence, head, at), p.dim);
      v.copy_row(j, p.vector(p.v, sequence, head, at), p.value_dim);
      if (p.grad) {
        grad_k[j] = p.key_sums(p.grad_k, p.dim, sequence, head, at);
        grad_v[j] = p.key_sums(p.grad_v, p.value_dim, sequence, head, at);
      }
    }
  }

  static void expect(const Problem& p, i64 sequence, i64 head, i64 at, Soon& soon) {
    soon.add(p.vector(p.k, sequence, head, at), p.dim);
    soon.add(p.vector(p.v, sequence, head, at), p.value_dim);
  }

  void expect_gradients(const Problem& p, Soon& soon) const {
    for (i64 j = 0; p.grad && j < count; ++j) soon.add(grad_k[j], p.dim), soon.add(grad_v[j], p.value_dim);
  }
};

INLINE Vec hyperbolic_tangent(Vec x) {
  const Vec square = x * x, small = exp_negative(-2.f * absolute(x)), far = (1.f - small) / (1.f + small);
  Vec series = splat(62.f / 2835);  // near 0, where `far` would cancel
  for (const float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = series * square + term;
  return square < 0.09f ? x * series : x < 0.f ? -far : far;
}

// A thread's scratch memory for the scores, and the steps that use it.
class Tile {
 public:
  Soon soon;  // the matmuls fetch what the caller lists here

  Tile() { std::fill_n(ones_, kKeys, 1.f); }

  // Adds the keys to the queries' running softmax.
  void forward(const Problem& p, Queries& queries, Keys& keys) {
    if (!begin(p, queries, keys)) return;
    dots(keys.k.numbers(), queries.q_columns, p.dim, queries.count, weights_);
    is_plain_ ? softmax<true>(p, queries, keys) : softmax<false>(p, queries, keys);
    Matmul{weights_.transposed(), keys.v.values, keys.v.stride, count_, queries.totals, shrink_.each}.run(queries.count, p.value_dim, soon);
  }

  // Adds to the queries' gradient, calls `wait`, and adds to those of the keys and values.
  template <class Wait>
  void backward(const Problem& p, Queries& queries, Keys& keys, const Wait& wait) {
    if (!begin(p, queries, keys)) return;
    dots(keys.k.numbers(), queries.q_columns, p.dim, queries.count, weights_);
    dots(keys.v.numbers(), queries.grad_columns, p.value_dim, queries.count, slopes_);
    is_plain_ ? pull_back<true>(p, queries, keys) : pull_back<false>(p, queries, keys);
    Matmul{slopes_.transposed(), keys.k.values, keys.k.stride, count_, queries.totals, ones_}.run(queries.count, p.dim, soon);
    wait();
    Matmul{slopes_.numbers(), queries.q.values, queries.q.stride, queries.count, keys.grad_k, ones_}.run(count_, p.dim, soon);
    Matmul{weights_.numbers(), queries.grad.values, queries.grad.stride, queries.count, keys.grad_v, ones_}.run(count_, p.value_dim, soon);
  }

 private:
  using Scores = Matrix<kKeys, kQueries>;

  bool begin(const Problem& p, const Queries& queries, const Keys& keys) {
    const int32_t first = queries.position.each[0], last = queries.position.each[queries.count - 1];
    for (count_ = keys.count; p.causal && count_ && keys.position[count_ - 1] > last;) --count_;
    is_plain_ = !p.bias.data && !p.dropout_keys && !p.softcap;
    for (i64 j = 0; j < count_; ++j) is_plain_ &= keys.first_viewer[j] <= first && last <= keys.last_viewer[j];
    return count_;
  }

  void dots(Numbers rows, Matrix<kMaxDim, kQueries>& columns, i64 depth, i64 count, Scores& out) {
    Vec* lines[kKeys];
    out.set_width(count);
    for (i64 j = 0; j < count_; ++j) lines[j] = out[j];
    Matmul{rows, columns.values, columns.stride, depth, lines, nullptr}.run(count_, count, soon);
  }

  // Key j's scores with one vector of queries, and their slope by the dot products.
  template <bool Plain>
  INLINE Point score(const Problem& p, const Queries& queries, const Keys& keys, i64 j, i64 v, Vec dot, float scale) const {
    Point found{dot * scale, splat(scale)};
    if (Plain) return found;
    if (const float cap = p.softcap) {
      const Vec capped = hyperbolic_tangent(found.value / cap);
      found = {capped * cap, (1.f - capped * capped) * scale};
    }
    for (i64 lane = 0; p.bias.data && lane < std::min<i64>(kLanes, queries.count - v * kLanes); ++lane) {
      found.value[lane] += queries.bias[v * kLanes + lane][keys.position[j] * p.bias.column];
    }
    const Bits distance = (Bits)(queries.position.vector[v] - keys.first_viewer[j]);
    found.value = distance <= static_cast<uint32_t>(keys.last_viewer[j] - keys.first_viewer[j]) ? found.value : splat(kHidden);
    return found;
  }

  template <bool Plain>
  INLINE Vec dropout(const Problem& p, const Queries& queries, const Keys& keys, i64 j, i64 v) const {
    if (Plain || !p.dropout_keys) return splat(1);
    const Bits column = Bits{} + static_cast<uint32_t>(keys.position[j]);
    return dropout_multipliers(queries.dropout_key.vector[v], column, p.dropout_threshold, p.dropout_scale);
  }

  template <bool Plain>
  void softmax(const Problem& p, Queries& queries, const Keys& keys) {
    const float scale = p.scale;
    const i64 count = count_, stride = weights_.stride;
    for (i64 v = 0; v < vectors_of(queries.count); ++v) {
      Vec* column = weights_.values + v;
      Vec peak = queries.peak.vector[v], other = peak;  // two chains, each half as long
      for (i64 j = 0; j < count; ++j) {
        const Vec found = column[j * stride] = score<Plain>(p, queries, keys, j, v, column[j * stride], scale).value;
        peak = found > peak ? found : peak;
        std::swap(peak, other);
      }
      peak = other > peak ? other : peak;
      const Vec shift = peak == kHidden ? Vec{} : peak;
      Vec sum{};
      for (i64 j = 0; j < count; ++j) {
        const Vec weights = exp_negative(column[j * stride] - shift);
        sum += weights;
        column[j * stride] = weights * dropout<Plain>(p, queries, keys, j, v);
      }
      shrink_.vector[v] = exp_negative(queries.peak.vector[v] - shift);
      queries.rest.vector[v] = queries.rest.vector[v] * shrink_.vector[v] + sum;
      queries.peak.vector[v] = peak;
    }
  }

  // Leaves the weights in `weights_`, and the dot products' gradient in `slopes_`.
  template <bool Plain>
  void pull_back(const Problem& p, const Queries& queries, const Keys& keys) {
    const float scale = p.scale;
    const i64 count = count_, stride = weights_.stride;
    for (i64 v = 0; v < vectors_of(queries.count); ++v) {
      const Vec peak = queries.peak.vector[v], rest = queries.rest.vector[v], delta = queries.delta.vector[v];
      Vec *weights = weights_.values + v, *slopes = slopes_.values + v;
      for (i64 j = 0; j < count; ++j, weights += stride, slopes += stride) {
        const Point found = score<Plain>(p, queries, keys, j, v, *weights, scale);
        const Vec weight = exp_negative(found.value - peak - rest), kept = dropout<Plain>(p, queries, keys, j, v);
        *slopes = weight * (*slopes * kept - delta) * found.slope;
        *weights = weight * kept;
      }
    }
  }

  Scores weights_, slopes_;
  PerQuery<float, Vec> shrink_;
  float ones_[kKeys];
  i64 count_;
  bool is_plain_;
};

INLINE void store_output(const Problem& p, i64 row, const Vec* total, float peak, float sum) {
  store_row(p.like_out(p.out, row), total, p.value_dim, sum == 0 ? 0 : 1 / sum);
  p.lse[row] = {peak, std::log(sum)};
}
