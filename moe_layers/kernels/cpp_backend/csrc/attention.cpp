// Block-sparse attention with an online softmax. All arithmetic is fp32.
//
// A task (see schedule.py) owns some positions and visits others. It lists the visited positions of
// all its live blocks, leaves out padding, and works through the list a chunk at a time. So small
// blocks fill a panel as well as large ones do.
#include <cmath>

#include "activations.h"
#include "panels.h"

namespace {

constexpr i64 kChunk = 128, kChunkVectors = kChunk / kLanes;
constexpr i64 kMaxRows = 132, kMaxDim = 256;  // the largest block in whole strips; the largest head
constexpr float kHidden = -INFINITY;

// The fields of these structs are in the order in which attention.py passes them.
struct Task {
  i64 batch, head, start, end, document_start, document_end, first_entry, end_entry, target;
};

struct Strided {
  const void* data;
  i64 batch, head, row, column;
};

struct Problem {
  i64 threads;
  Dtype dtype;
  i64 heads, heads_per_key, queries, keys, dim, block, causal, num_tasks, dropout_threshold;
  double dropout_scale, scale;
  Strided q, k, v, bias;
  const bool* padding;
  const uint32_t* dropout_keys;
  const Task* tasks;
  const int32_t* blocks;
};

struct LogSum {
  float peak, rest;
};

struct Forward : Problem {
  void* out;
  LogSum* lse;
};

struct Backward : Problem {
  const void* grad;
  const LogSum* lse;
  const float* delta;
  void *first, *second;  // the gradient of q; or, when `second` is not null, those of k and v
};

// One head's vectors, by position.
struct Sequence {
  Array origin;
  i64 stride, first_position;
  Array at(i64 position) const { return origin + (position - first_position) * stride; }
};

// A matrix of at most kMaxRows rows in one thread's scratch memory.
template <i64 Columns>
struct Rows {
  static constexpr i64 kStride = Columns / kLanes + 1;  // odd, to spread over the cache's sets
  Vec values[kMaxRows][kStride];
  const float* pointers[kMaxRows];
  const float* const* rows() {
    for (i64 r = 0; r < kMaxRows; ++r) pointers[r] = reinterpret_cast<const float*>(values[r]);
    return pointers;
  }
};

// The result of a product, panel by panel.
template <i64 Columns>
struct Sums {
  Line panels[Columns / kPanel][kMaxRows];
  Vec& at(i64 row, i64 vector) { return panels[vector / kPanelVectors][row].part[vector % kPanelVectors]; }
};

struct Memory {
  Rows<kMaxDim> owned[2];
  Sums<kChunk> dots[2];
  Rows<kChunk> factors[2];
  Sums<kMaxDim> totals[2];
  Panel panel;
  Prefetches soon;
  std::vector<int32_t> visited;
};

class Worker {
 public:
  Worker(const Problem& p, const Task& task, bool owns_keys)
      : p(p), task(task), owns_keys(owns_keys), count(task.end - task.start),
        first_query(p.keys - p.queries), m(*memory_.take(1)),
        query_row((task.batch * p.heads + task.head) * p.queries - first_query),
        q(sequence(p.q, task.head, first_query)), k(sequence(p.k, task.head / p.heads_per_key, 0)),
        v(sequence(p.v, task.head / p.heads_per_key, 0)) {
    m.visited.clear();
    for (i64 entry = task.first_entry; entry < task.end_entry; ++entry) {
      const i64 start = task.document_start + p.blocks[entry] * p.block;
      const i64 end = std::min({start + p.block, task.document_end, p.causal && !owns_keys ? task.end : p.keys});
      for (i64 at = owns_keys ? std::max(start, first_query) : start; at < end; ++at) {
        if (owns_keys || !is_padding(at)) m.visited.push_back(at);
      }
    }
    visited = m.visited.size();
    if (visited) m.visited.resize(visited + kLanes, m.visited.back());  // for whole vectors
  }

  bool is_padding(i64 key) const { return p.padding && p.padding[task.batch * p.keys + key]; }

  // Starts on the next chunk, if there is one.
  bool next() {
    done += size;
    size = std::min(kChunk, visited - done);
    positions = m.visited.data() + done;
    return size > 0;
  }

  void load_owned(int slot, const Sequence& from) {
    for (i64 r = 0; r < count; ++r) {
      const i64 dim = owns_keys && is_padding(task.start + r) ? 0 : p.dim;
      for (i64 d = 0; d < p.dim; d += kLanes) {
        m.owned[slot].values[r][d / kLanes] = from.at(task.start + r).load(d, dim - d);
      }
    }
    for (i64 n = 0; n * kPanel < p.dim; ++n) std::fill_n(m.totals[slot].panels[n], kMaxRows, Line{});
  }

  // The next product fetches these entries of the list.
  void expect(const Sequence& from, i64 first, i64 count) {
    m.soon.clear();
    for (i64 at = first; at < std::min(first + count, visited); ++at) m.soon.add(from.at(m.visited[at]), p.dim);
  }

  // dots[slot] = owned[slot] . the chunk's vectors
  void take_dots(int slot, const Sequence& from) {
    const float* const* rows = m.owned[slot].rows();
    for (i64 n = 0; n * kPanel < size; ++n) {
      const Along vectors{p.dim, [&](int v) { return size - n * kPanel - v * kLanes; },
                          [&](int v, i64 lane) { return from.at(positions[n * kPanel + v * kLanes + lane]); }};
      vectors.pack(m.panel, 0, p.dim);
      expect(from, done + kChunk + n * kPanel, kPanel);
      multiply(rows, count, 0, p.dim, m.panel, vectors.width(), m.dots[slot].panels[n], false, m.soon);
    }
  }

  // totals[slot] += factors[slot] @ the chunk's vectors
  void add_weighted(int slot, const Sequence& from) {
    const float* const* rows = m.factors[slot].rows();
    for (i64 n = 0, column = 0; column < p.dim; ++n, column += kPanel) {
      const Across vectors{size, p.dim - column, [&](i64 i) { return from.at(positions[i]) + column; }};
      vectors.pack(m.panel, 0, size);
      multiply(rows, count, 0, size, m.panel, vectors.width(), m.totals[slot].panels[n], true, m.soon);
    }
  }

  void store(int slot, void* to, i64 r, float factor) {
    const Array row = Array(to, p.dtype) + (task.target + r) * p.dim;
    for (i64 d = 0; d < p.dim; d += kLanes) {
      row.store(d, m.totals[slot].at(r, d / kLanes) * factor, p.dim - d);
    }
  }

  INLINE Ints positions_of(i64 vector) const {
    Ints lanes;
    std::memcpy(&lanes, positions + vector * kLanes, sizeof lanes);
    return lanes;
  }

  // Row r's scores against one vector of the chunk.
  INLINE Vec scores(i64 r, i64 vector) const {
    const Ints own = Ints{} + static_cast<int32_t>(task.start + r), others = positions_of(vector);
    const Ints queries = owns_keys ? others : own, keys = owns_keys ? own : others;
    Vec found = m.dots[0].at(r, vector) * static_cast<float>(p.scale);
    if (p.bias.data) {
      const float* bias = static_cast<const float*>(p.bias.data) + task.batch * p.bias.batch + task.head * p.bias.head;
      for (int lane = 0; lane < kLanes; ++lane) {
        found[lane] += bias[(queries[lane] - first_query) * p.bias.row + keys[lane] * p.bias.column];
      }
    }
    if (p.causal) found = keys > queries ? splat(kHidden) : found;
    const int32_t left = size - vector * kLanes;
    return (Ints)lane_numbers() >= left ? splat(kHidden) : found;
  }

  INLINE Vec dropout(Bits query_keys, Bits key_positions) const {
    if (!p.dropout_keys) return splat(1);
    return dropout_multipliers(query_keys, key_positions, p.dropout_threshold, p.dropout_scale);
  }

  uint32_t dropout_key(i64 query) const { return p.dropout_keys ? p.dropout_keys[query_row + query] : 0; }
  i64 vectors() const { return ceil_div(size, kLanes); }

  const Problem& p;
  const Task& task;
  const bool owns_keys;
  const i64 count, first_query;
  Memory& m;
  const i64 query_row;  // plus a position: that query's row in [batch, heads, queries]
  const Sequence q, k, v;
  const int32_t* positions = nullptr;
  i64 visited = 0, done = 0, size = 0;

 private:
  Sequence sequence(const Strided& from, i64 head, i64 first) const {
    return {Array(from.data, p.dtype) + (task.batch * from.batch + head * from.head), from.row, first};
  }

  static inline thread_local Scratch<Memory> memory_;
};

void forward(const Forward& p, const Task& task) {
  Worker w(p, task, false);
  float highest[kMaxRows];
  Vec sums[kMaxRows];
  std::fill_n(highest, w.count, kHidden);
  std::fill_n(sums, w.count, Vec{});
  w.load_owned(0, w.q);
  while (w.next()) {
    w.take_dots(0, w.k);
    for (i64 r = 0; r < w.count; ++r) {
      Vec scores[kChunkVectors], peak = splat(highest[r]);
      for (i64 i = 0; i < w.vectors(); ++i) {
        scores[i] = w.scores(r, i);
        peak = scores[i] > peak ? scores[i] : peak;
      }
      const float top = max_lane(peak), shift = top == kHidden ? 0 : top;
      if (top != highest[r]) {
        const Vec shrink = exp_negative(splat(highest[r] - shift));
        sums[r] *= shrink;
        for (i64 d = 0; d < p.dim; d += kLanes) w.m.totals[0].at(r, d / kLanes) *= shrink;
        highest[r] = top;
      }
      const Bits key = Bits{} + w.dropout_key(task.start + r);
      for (i64 i = 0; i < w.vectors(); ++i) {
        const Vec weights = exp_negative(scores[i] - shift);
        sums[r] += weights;
        w.m.factors[0].values[r][i] = weights * w.dropout(key, (Bits)w.positions_of(i));
      }
    }
    w.add_weighted(0, w.v);
  }
  for (i64 r = 0; r < w.count; ++r) {
    const float sum = sum_lanes(sums[r]);
    w.store(0, p.out, r, sum == 0 ? 0 : 1 / sum);
    p.lse[task.target + r] = {highest[r], std::log(sum)};
  }
}

// The same for both sides, since the scores of one are the transpose of the other's.
void backward(const Backward& p, const Task& task) {
  const bool owns_keys = p.second;
  Worker w(p, task, owns_keys);
  const Sequence grad{Array(p.grad, p.dtype) + (w.query_row + w.first_query) * p.dim, p.dim, w.first_query};
  w.load_owned(0, owns_keys ? w.k : w.q);
  w.load_owned(1, owns_keys ? w.v : grad);
  while (w.next()) {
    w.take_dots(0, owns_keys ? w.q : w.k);
    w.take_dots(1, owns_keys ? grad : w.v);
    for (i64 i = 0; i < w.vectors(); ++i) {
      Vec peak = {}, rest = {}, delta = {};
      Bits query_keys = {};
      for (int lane = 0; owns_keys && lane < kLanes; ++lane) {
        const i64 query = w.positions[i * kLanes + lane];
        peak[lane] = p.lse[w.query_row + query].peak;
        rest[lane] = p.lse[w.query_row + query].rest;
        delta[lane] = p.delta[w.query_row + query];
        query_keys[lane] = w.dropout_key(query);
      }
      for (i64 r = 0, own = task.start; r < w.count; ++r, ++own) {
        if (!owns_keys) {
          peak = splat(p.lse[w.query_row + own].peak);
          rest = splat(p.lse[w.query_row + own].rest);
          delta = splat(p.delta[w.query_row + own]);
          query_keys = Bits{} + w.dropout_key(own);
        }
        const bool hidden = owns_keys && w.is_padding(own);
        const Vec weights = hidden ? Vec{} : exp_negative(w.scores(r, i) - peak - rest);
        const Vec kept = w.dropout(query_keys, owns_keys ? Bits{} + static_cast<uint32_t>(own) : (Bits)w.positions_of(i));
        w.m.factors[0].values[r][i] = weights * (w.m.dots[1].at(r, i) * kept - delta);
        w.m.factors[1].values[r][i] = weights * kept;
      }
    }
    w.add_weighted(0, owns_keys ? w.q : w.k);
    if (owns_keys) w.add_weighted(1, grad);
  }
  for (i64 r = 0; r < w.count; ++r) {
    w.store(0, p.first, r, p.scale);
    if (owns_keys) w.store(1, p.second, r, 1);
  }
}

}  // namespace

EXPORT int attention_forward(const Forward* p) {
  return status_of([&] { parallel_for(p->threads, p->num_tasks, [&](i64 i) { forward(*p, p->tasks[i]); }); });
}

EXPORT int attention_backward(const Backward* p) {
  return status_of([&] { parallel_for(p->threads, p->num_tasks, [&](i64 i) { backward(*p, p->tasks[i]); }); });
}
