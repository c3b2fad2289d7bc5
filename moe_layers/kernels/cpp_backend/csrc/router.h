// A token's scores and choices, by the rules of routing/router.py. E experts, k choices.
#pragma once

#include <cmath>
#include <limits>

#include "activations.h"
#include "threads.h"

enum Score : i64 { kSoftmax, kSoftmaxAfterTopK, kSigmoid };

// The fields are in the order in which decoding.py passes them.
struct Rule {
  i64 experts, k;
  Score score;
  i64 renormalize, groups, top_groups, rank_by;
  const float* bias;  // the balancing bias, or null

  bool shares_out() const { return renormalize || score == kSoftmaxAfterTopK; }
  bool is_steered() const { return bias || groups > 1; }
};

constexpr float kInfinity = std::numeric_limits<float>::infinity();

INLINE Ints lanes_below(i64 count) { return (Ints)lane_numbers() < static_cast<int32_t>(count); }

// out = the scores of `logits`, scaled to sum to 1; it may be `logits`. They are taken relative to
// the highest, so that they cannot all underflow. For a softmax it returns the logsumexp.
inline float shares(const float* logits, i64 count, bool of_sigmoid, float* out) {
  Vec highest = splat(-kInfinity), total = {};
  for (i64 at = 0; at < count; at += kLanes) {
    const Vec some = Array(logits).load(at, count - at);
    highest = lanes_below(count - at) & (some > highest) ? some : highest;
  }
  const float shift = of_sigmoid ? std::min(max_lane(highest), 0.f) : max_lane(highest);
  for (i64 at = 0; at < count; at += kLanes) {
    const Vec some = Array(logits).load(at, count - at);
    const Vec scaled = of_sigmoid ? exp_negative((some > 0.f ? Vec{} : some) - shift) / (1.f + exp_negative(-absolute(some)))
                                  : exp_negative(some - shift);
    total += lanes_below(count - at) ? scaled : Vec{};
    Array(out).store(at, scaled, count - at);
  }
  const float sum = sum_lanes(total);
  for (i64 at = 0; at < count; ++at) out[at] /= sum;
  return shift + std::log(sum);
}

inline void sigmoids(const float* logits, i64 count, float* out) {
  for (i64 at = 0; at < count; at += kLanes) Array(out).store(at, sigmoid(Array(logits).load(at, count - at)), count - at);
}

// The indices of the k highest values, best first. Of equals the earlier wins, and a NaN ranks
// first, as in torch, so that it reaches the output.
inline void top_k(const float* values, i64 count, i64 k, i64* best) {
  thread_local Scratch<Vec> memory;
  const i64 vectors = ceil_div(count, kLanes);
  Vec* left = memory.take(vectors);
  for (i64 v = 0; v < vectors; ++v) {
    const Vec some = Array(values).load(v * kLanes, count - v * kLanes), lowest = splat(-3.4e38f);
    left[v] = lanes_below(count - v * kLanes) ? (some != some ? splat(kInfinity) : some < lowest ? lowest : some) : splat(-kInfinity);
  }
  for (i64 place = 0; place < k; ++place) {
    Vec highest = left[0];
    Ints where = {};
    for (int32_t v = 1; v < vectors; ++v) {
      where = left[v] > highest ? Ints{} + v : where;
      highest = left[v] > highest ? left[v] : highest;
    }
    const Ints index = highest == max_lane(highest) ? where * kLanes + (Ints)lane_numbers() : Ints{} + INT32_MAX;
    int32_t first = index[0];
    for (int lane = 1; lane < kLanes; ++lane) first = std::min<int32_t>(first, index[lane]);
    best[place] = first;
    left[first / kLanes] = (Ints)lane_numbers() == first % kLanes ? splat(-kInfinity) : left[first / kLanes];
  }
}

inline void bar_other_groups(const Rule& rule, float* ranking) {
  thread_local Scratch<i64> index_memory;
  thread_local Scratch<float> sum_memory;
  const i64 size = rule.experts / rule.groups;
  i64* best = index_memory.take(std::max(size, rule.groups));
  float* sums = sum_memory.take(rule.groups);
  for (i64 group = 0; group < rule.groups; ++group) {
    top_k(ranking + group * size, size, rule.rank_by, best);
    sums[group] = 0;
    for (i64 i = 0; i < rule.rank_by; ++i) sums[group] += ranking[group * size + best[i]];
  }
  top_k(sums, rule.groups, rule.top_groups, best);
  for (i64 group = 0; group < rule.groups; ++group) {
    if (!std::count(best, best + rule.top_groups, group)) std::fill_n(ranking + group * size, size, -kInfinity);
  }
}

// Fills probs [E], chosen and scores [k], and if the rule is steered, `unsteered` [k]. Returns the
// logsumexp of the logits.
inline float choose(const Rule& rule, const float* logits, float* probs, i64* chosen, float* scores, i64* unsteered) {
  thread_local Scratch<float> memory;
  float *ranking = memory.take(2 * rule.experts), *own = ranking + rule.experts;
  const float log_partition = shares(logits, rule.experts, false, probs);
  const float* values = rule.score == kSigmoid ? own : rule.score == kSoftmax ? probs : logits;
  if (rule.score == kSigmoid) {
    shares(logits, rule.experts, true, probs);
    sigmoids(logits, rule.experts, own);
  }
  top_k(logits, rule.experts, rule.k, rule.is_steered() ? unsteered : chosen);
  if (rule.is_steered()) {
    for (i64 e = 0; e < rule.experts; ++e) ranking[e] = rule.bias ? values[e] + rule.bias[e] : values[e];
    if (rule.groups > 1) bar_other_groups(rule, ranking);
    top_k(ranking, rule.experts, rule.k, chosen);
  }
  for (i64 j = 0; j < rule.k; ++j) scores[j] = (rule.shares_out() ? logits : values)[chosen[j]];
  if (rule.shares_out()) shares(scores, rule.k, rule.score == kSigmoid, scores);
  return log_partition;
}
