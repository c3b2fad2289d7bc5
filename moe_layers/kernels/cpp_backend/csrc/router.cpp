// The fused router and the sort. T tokens choose k of E experts. The fields of each struct are in
// the order in which router.py passes them.
#include "router.h"

namespace {

struct Forward {
  Rule rule;
  i64 threads, num_tokens;
  const float* logits;
  const bool* padding;
  float *probs, *scores, *log_partition;
  i64 *experts, *unsteered, *counts;
  int16_t* kept;
};

// A step is the distance from one token's gradient to the next one's: 0 where all share one.
struct Backward {
  Rule rule;
  i64 threads, num_tokens;
  const float* logits;
  const int16_t* kept;
  const float *grad_scores, *grad_probs;
  i64 probs_step;
  const float* grad_partition;
  i64 partition_step;
  float* grad_logits;
};

struct Balance {
  i64 experts, per_token;
  const i64* load;
  const float* prob_sums;
  float *loss, *slopes;
};

struct Sort {
  const i64* experts;
  i64 count, num_experts, rows;
  int32_t *choices, *offsets;
};

template <class Problem, class Task>
void for_each_token(const Problem& p, const Task& task) {
  const i64 step = ceil_div(16384, p.rule.experts);  // enough to repay the waking of a thread
  parallel_for(p.threads, ceil_div(p.num_tokens, step), [&](i64 index) {
    for (i64 token = index * step; token < std::min((index + 1) * step, p.num_tokens); ++token) task(token);
  });
}

void forward(const Forward& p) {
  const i64 count = p.rule.experts, k = p.rule.k;
  i64* unsteered = p.rule.is_steered() ? p.unsteered : p.experts;
  for_each_token(p, [&](i64 t) {
    p.log_partition[t] = choose(p.rule, p.logits + t * count, p.probs + t * count, p.experts + t * k, p.scores + t * k, unsteered + t * k);
    std::copy_n(p.experts + t * k, k, p.kept + t * k);
    for (i64 j = t * k; p.padding && p.padding[t] && j < (t + 1) * k; ++j) p.experts[j] = unsteered[j] = count;
  });
  std::fill_n(p.counts, 2 * count, 0);
  for (i64 at = 0; at < p.num_tokens * k; ++at) {
    if (p.experts[at] < count) ++p.counts[p.experts[at]], ++p.counts[count + unsteered[at]];
  }
}

// out = the gradient by the logarithms of the scores whose `shares` have the gradient `grad`.
void through_shares(const float* shares, const float* grad, i64 count, float* out) {
  Vec common = {};
  for (i64 at = 0; at < count; at += kLanes) common += Array(shares).load(at, count - at) * Array(grad).load(at, count - at);
  const float sum = sum_lanes(common);
  for (i64 at = 0; at < count; ++at) out[at] = shares[at] * (grad[at] - sum);
}

void backward(const Backward& p) {
  const i64 count = p.rule.experts, k = p.rule.k;
  const bool is_sigmoid = p.rule.score == kSigmoid;
  for_each_token(p, [&](i64 t) {
    thread_local Scratch<float> memory;
    float *values = memory.take(count + k), *picked = values + count, *out = p.grad_logits + t * count;
    const float *logits = p.logits + t * count, *of_scores = p.grad_scores + t * k;
    const int16_t* chosen = p.kept + t * k;
    for (i64 e = 0; e < count; ++e) out[e] = p.grad_probs ? p.grad_probs[t * p.probs_step + e] : 0;
    for (i64 j = 0; j < k && !is_sigmoid && !p.rule.shares_out(); ++j) out[chosen[j]] += of_scores[j];
    shares(logits, count, is_sigmoid, values);
    through_shares(values, out, count, out);
    for (i64 j = 0; j < k; ++j) picked[j] = logits[chosen[j]];
    if (p.rule.shares_out()) {
      shares(picked, k, is_sigmoid, picked);
      through_shares(picked, of_scores, k, picked);
      for (i64 j = 0; j < k; ++j) out[chosen[j]] += picked[j];
    } else if (is_sigmoid) {
      sigmoids(picked, k, 1, picked);
      for (i64 j = 0; j < k; ++j) out[chosen[j]] += picked[j] * of_scores[j];
    }
    if (is_sigmoid) {
      sigmoids(logits, count, -1, values);
      for (i64 e = 0; e < count; ++e) out[e] *= values[e];
    }
    if (!p.grad_partition) return;
    if (is_sigmoid) shares(logits, count, false, values);
    for (i64 e = 0; e < count; ++e) out[e] += values[e] * p.grad_partition[t * p.partition_step];
  });
}

}  // namespace

EXPORT int router_forward(const Forward* problem) {
  return status_of([&] { forward(*problem); });
}

EXPORT int router_backward(const Backward* problem) {
  return status_of([&] { backward(*problem); });
}

EXPORT int router_balance(const Balance* p) {
  *p->loss = balance_loss(p->load, p->prob_sums, p->experts, p->per_token, p->slopes);
  return 0;
}

EXPORT int router_sort(const Sort* p) {
  return status_of([&] { sort_choices(p->experts, p->count, p->num_experts, p->rows, p->choices, p->offsets); });
}
