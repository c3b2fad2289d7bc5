// A whole layer on a few tokens, in one call and without gradients: logits, choices, losses and
// experts. T tokens of width D choose k of E experts of hidden width H. Weights are read where they
// lie and in their own dtype, and those of idle experts not at all. All else is fp32.
#include "panels.h"
#include "router.h"
#include "sorting.h"

namespace {

enum Loss { kWeighted, kBalance, kZ, kSequence };

// The fields are in the order in which decoding.py passes them.
struct Decoding {
  i64 threads, num_tokens, sequence_length;
  Array x, y;
  const bool* padding;
  Rule rule;
  const void *router, *router_bias;  // without a router, all logits are 0
  Dtype router_dtype;
  const void *w_in, *w_out, *b_in, *b_out;
  Dtype dtype;
  i64 width, hidden;
  Activation activation;
  i64 gated, counted;  // how many of a token's first choices the losses count
  double scale, balance_weight, z_weight, sequence_weight;
  // Where a shared expert has none of these, it adds to `y`.
  float *logits, *probs, *scores, *log_partition, *losses;
  i64 *experts, *unsteered, *demand;

  bool is_real(i64 token) const { return !padding || !padding[token]; }
};

// Lane l is row . matrix[first + l], for the rows of the [count, depth] matrix that exist.
Vec dot_products(const float* row, Array matrix, i64 first, i64 count, i64 depth) {
  const Along weights{depth, [&](int) { return count - first; }, [&](int, i64 lane) { return matrix + (first + lane) * depth; }};
  return weights.dot_products(Array(row), 0);
}

// Waking a thread takes as long as reading this many weights.
i64 threads_for(const Decoding& p, i64 weights) { return weights < 1 << 16 ? 1 : p.threads; }

void route(const Decoding& p, const float* x) {
  const i64 count = p.rule.experts, k = p.rule.k;
  parallel_for(threads_for(p, p.num_tokens * count * p.width / 4), ceil_div(count, kLanes), [&](i64 index) {
    for (i64 t = 0, first = index * kLanes; t < p.num_tokens; ++t) {
      Vec some = p.router && p.is_real(t) ? dot_products(x + t * p.width, {p.router, p.router_dtype}, first, count, p.width) : Vec{};
      if (p.router_bias) some += Array(p.router_bias, p.router_dtype).load(first, count - first);
      Array(p.logits + t * count).store(first, some, count - first);
    }
  });
  std::fill_n(p.demand, count, 0);
  for (i64 t = 0; t < p.num_tokens; ++t) {
    i64 *chosen = p.experts + t * k, *unsteered = p.unsteered + t * k;
    p.log_partition[t] = choose(p.rule, p.logits + t * count, p.probs + t * count, chosen, p.scores + t * k, unsteered);
    for (i64 j = 0; j < k; ++j) {
      p.scores[t * k + j] *= static_cast<float>(p.scale);
      if (p.is_real(t)) ++p.demand[chosen[j]];
      else chosen[j] = unsteered[j] = count;
      if (!p.rule.is_steered()) unsteered[j] = chosen[j];
    }
  }
}

// The balance loss of the tokens from `first` on, and how many of them are real.
std::pair<float, i64> balance_of(const Decoding& p, i64 first, i64 tokens) {
  const i64 count = p.rule.experts;
  std::vector<i64> load(count);
  std::vector<float> sums(count);
  i64 real = 0;
  for (i64 t = first; t < first + tokens; ++t) {
    if (!p.is_real(t)) continue;
    ++real;
    for (i64 j = 0; j < p.counted; ++j) ++load[p.unsteered[t * p.rule.k + j]];
    for (i64 e = 0; e < count; ++e) sums[e] += p.probs[t * count + e];
  }
  double total = 0;
  for (i64 e = 0; e < count; ++e) total += static_cast<double>(load[e]) * sums[e];
  return {real ? count * total / (p.counted * real * real) : 0, real};
}

void losses(const Decoding& p) {
  const auto [balance, real] = balance_of(p, 0, p.num_tokens);
  float z = 0, within = 0;
  i64 sequences = 0;
  for (i64 t = 0; p.z_weight && t < p.num_tokens; ++t) z += p.is_real(t) ? p.log_partition[t] * p.log_partition[t] : 0;
  for (i64 t = 0; p.sequence_weight && t < p.num_tokens; t += p.sequence_length) {
    const auto [loss, own] = balance_of(p, t, p.sequence_length);
    within += loss, sequences += own > 0;
  }
  p.losses[kBalance] = balance;
  p.losses[kZ] = z /= std::max<i64>(real, 1);
  p.losses[kSequence] = within /= std::max<i64>(sequences, 1);
  p.losses[kWeighted] = p.balance_weight * balance + p.z_weight * z + p.sequence_weight * within;
}

// A task is one vector of an expert's hidden units, and then one vector of the output's columns.
void run_experts(const Decoding& p, const float* x, bool adds) {
  const i64 count = p.rule.experts, k = p.rule.k, rows = p.num_tokens * k, projected = p.hidden << p.gated;
  std::vector<int32_t> choices(rows), offsets(count + 1), busy;
  sort_choices(p.experts, rows, count, rows, choices.data(), offsets.data());
  for (i64 e = 0; e < count; ++e) {
    if (offsets[e] < offsets[e + 1]) busy.push_back(e);
  }
  thread_local Scratch<float> memory;
  float* activations = memory.take(rows * p.hidden);
  const i64 threads = threads_for(p, offsets[count] * p.hidden * p.width), parts = ceil_div(p.hidden, kLanes);
  parallel_runs(threads, busy.size() * parts, [&](i64 index) {
    const i64 expert = busy[index / parts], unit = index % parts * kLanes, left = p.hidden - unit;
    for (i64 row = offsets[expert]; row < offsets[expert + 1]; ++row) {
      const auto project = [&](i64 first) {
        const Vec sum = dot_products(x + choices[row] / k * p.width, Array(p.w_in, p.dtype) + first * p.width, unit, p.hidden, p.width);
        return p.b_in ? sum + Array(p.b_in, p.dtype).load(first + unit, left) : sum;
      };
      Vec value = p.activation.gate(project(expert * projected)).value * p.scores[choices[row]];
      if (p.gated) value *= p.activation.linear(project(expert * projected + p.hidden));
      Array(activations + row * p.hidden).store(unit, value, left);
    }
  });
  // Several vectors, so that a task reads a long run of each expert's weights.
  constexpr i64 kColumns = 32;
  parallel_runs(threads, ceil_div(p.width, kColumns), [&](i64 index) {
    thread_local Scratch<Vec> sum_memory;
    const i64 first = index * kColumns, vectors = ceil_div(std::min(kColumns, p.width - first), kLanes);
    Vec* sums = sum_memory.take(p.num_tokens * vectors);
    std::fill_n(sums, p.num_tokens * vectors, Vec{});
    for (const i64 expert : busy) {
      const Array weights = Array(p.w_out, p.dtype) + expert * p.width * p.hidden;
      for (i64 v = 0, column = first; v < vectors; ++v, column += kLanes) {
        for (i64 row = offsets[expert]; row < offsets[expert + 1]; ++row) {
          Vec& sum = sums[choices[row] / k * vectors + v];
          sum += dot_products(activations + row * p.hidden, weights, column, p.width, p.hidden);
          if (p.b_out) sum += p.scores[choices[row]] * Array(p.b_out, p.dtype).load(expert * p.width + column, p.width - column);
        }
      }
    }
    for (i64 t = 0; t < p.num_tokens; ++t) {
      for (i64 v = 0, column = first; v < vectors; ++v, column += kLanes) {
        const Vec before = adds ? p.y.load(t * p.width + column, p.width - column) : Vec{};
        p.y.store(t * p.width + column, before + sums[t * vectors + v], p.width - column);
      }
    }
  });
}

void decode(Decoding p) {
  const i64 size = p.num_tokens * p.width, tokens = p.num_tokens;
  thread_local Scratch<float> memory;
  thread_local Scratch<i64> index_memory;
  float* x = memory.take(size + 4 * tokens);
  for (i64 at = 0; at < size; at += kLanes) Array(x).store(at, p.x.load(at, size - at), size - at);
  const bool is_shared = !p.losses;
  if (is_shared) {
    p.logits = x + size, p.probs = p.logits + tokens, p.scores = p.probs + tokens, p.log_partition = p.scores + tokens;
    p.experts = index_memory.take(2 * tokens + 1), p.unsteered = p.experts + tokens, p.demand = p.unsteered + tokens;
  }
  route(p, x);
  if (!is_shared) losses(p);
  run_experts(p, x, is_shared);
}

}  // namespace

EXPORT int decoding_forward(const Decoding* problem) {
  return status_of([&] { decode(*problem); });
}
