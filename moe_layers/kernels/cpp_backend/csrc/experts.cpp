// The experts' fused feed-forward. T tokens of width D; E experts of hidden width H; R rows,
// sorted by expert; P is 2H with a gate, and H without. All sums are fp32. The operands of the
// products (x, grad and the two scratch matrices) are kOperand.
//
// Every element of a result belongs to one task, which sums it in a fixed order. So there are no
// atomics, nothing of size R x D, and the bits do not depend on the number of threads.
#include "activations.h"
#include "panels.h"
#include "sorting.h"

namespace {

INLINE Array operand(const void* data) { return {data, kOperand}; }

// The fields of these structs are in the order in which experts.py passes them.
struct Problem {
  i64 threads;
  Dtype dtype;
  Activation activation;
  i64 gated, num_tokens, width, hidden, num_experts, dropout_threshold;
  double dropout_scale;
  const void* x;
  const float* scores;
  const void *w_in, *b_in, *w_out;
  const int32_t *tokens, *offsets;
  const uint32_t* keys;
  void* pre;           // [R, P]; null when no backward pass will follow
  void* activations;   // [R, H] scratch: activation x dropout x score
  const void* by_torch;  // the pass's first product, if torch has computed it: [R, P], or [R, H]

  bool decodes() const { return !pre && num_tokens <= 16; }
  i64 projected() const { return gated ? 2 * hidden : hidden; }
  Array token_of(const void* matrix, i64 row) const { return operand(matrix) + tokens[row] * width; }
  Array typed(const void* data) const { return {data, kPerWord == 1 ? dtype : kOperand}; }

  // Some units of a row of an [R, P] matrix, with those that they gate.
  INLINE void expect_projection(Array matrix, i64 row, i64 unit, i64 units, Prefetches& soon) const {
    for (i64 at = unit; at < projected(); at += hidden) soon.add(matrix + (row * projected() + at), units);
  }

  INLINE Vec dropout(i64 row, i64 column) const {
    if (!keys) return splat(1);
    return dropout_multipliers(Bits{} + keys[row], lane_numbers() + static_cast<uint32_t>(column),
                               dropout_threshold, dropout_scale);
  }
};

struct Forward : Problem {
  void* y;  // null if torch is to compute it
};

struct WeightGradient {
  void* data;
  Dtype dtype;
  i64 add;  // to what is there, or overwrite it
};

struct Backward : Problem {
  const void* grad;
  void* grad_pre;   // [R, P] scratch
  void* grad_x;     // like the weights' gradients, null when it is not wanted
  float* grad_scores;
  void* grad_b_in;
  WeightGradient grad_w_in, grad_w_out;
};

struct Sort {
  const i64* experts;
  i64 count, num_experts, rows;
  int32_t *choices, *offsets;
};

// Enough rows to repay the packing of a panel, and few enough to share out a crowded expert.
constexpr i64 kBlockRows = 576;

struct Block {
  i64 expert, first, count;
};

void add_blocks(std::vector<Block>& blocks, i64 expert, i64 first, i64 end) {
  for (i64 left = ceil_div(end - first, kBlockRows); left > 0; --left) {
    const i64 count = std::min(whole_strips(ceil_div(end - first, left)), end - first);
    blocks.push_back({expert, first, count});
    first += count;
  }
}

// Calls task(block, first column, its weights, the next task's) for each block of rows and each
// `step` columns of H.
template <class WeightsOf, class Task>
void for_each_hidden_tile(const Problem& p, i64 step, const WeightsOf& weights_of, const Task& task) {
  std::vector<Block> blocks;
  for (i64 e = 0; e < p.num_experts; ++e) add_blocks(blocks, e, p.offsets[e], p.offsets[e + 1]);
  const i64 panels = ceil_div(p.hidden, step), count = blocks.size() * panels;
  const auto weights = [&](i64 index) { return weights_of(blocks[index / panels].expert, index % panels * step); };
  parallel_runs(p.threads, count, [&](i64 index) {
    task(blocks[index / panels], index % panels * step, weights(index), weights(std::min(index + 1, count - 1)));
  });
}

// The panel from `column` on, of one expert's [depth, width] matrix.
auto across(Array matrices, i64 expert, i64 depth, i64 width, i64 column) {
  const Array corner = matrices + (expert * depth * width + column);
  return Across{depth, width - column, [=](i64 d) { return corner + d * width; }};
}

// As `product`, where load(r, v) reads a result that is there already.
template <class Finish, class Load>
void given_product(i64 count, const Finish& finish, const Load& load) {
  for (i64 r = 0; r < count; ++r) {
    Line line;
    for (int v = 0; v < kPanelVectors; ++v) line.part[v] = load(r, v);
    finish(r, line);
  }
}

// pre = x[token] @ w_in.T + b_in, then the activation. With a gate, a panel's first half holds
// gate columns and its second half the columns that they gate.
void project_in(const Problem& p) {
  const int vectors = p.gated ? kPanelVectors / 2 : kPanelVectors;
  const auto unit_of = [&](i64 column, int v) { return column + (v & (vectors - 1)) * kLanes; };
  const auto projection_of = [&](i64 expert, i64 column, int v) {
    return expert * p.projected() + (v >= vectors) * p.hidden + unit_of(column, v);
  };
  const auto weights_of = [&](i64 expert, i64 column) {
    return Along{p.width, [&, column](int v) { return p.hidden - unit_of(column, v); },
                 [&, expert, column](int v, i64 lane) {
                   return p.typed(p.w_in) + (projection_of(expert, column, v) + lane) * p.width;
                 }};
  };
  for_each_hidden_tile(p, vectors * kLanes, weights_of, [&](Block block, i64 column, const auto& weights, const auto& next) {
    Line bias = {};
    for (int v = 0; p.b_in && v < kPanelVectors; ++v) {
      bias.part[v] = p.typed(p.b_in).load(projection_of(block.expert, column, v), weights.lanes(v));
    }
    const i64 units = std::min<i64>(vectors * kLanes, p.hidden - column);
    const auto token = [&](i64 r) { return p.token_of(p.x, block.first + r); };
    const auto touch = [&](i64 r, Prefetches& soon) {
      if (p.pre) p.expect_projection(p.typed(p.pre), block.first + r, column, units, soon);
      soon.add(operand(p.activations) + ((block.first + r) * p.hidden + column), units);
    };
    const auto activate = [&](i64 r, const Line& line) {
      const i64 row = block.first + r;
      for (int v = 0; v * kLanes < units; ++v) {
        const i64 unit = column + v * kLanes, left = p.hidden - unit;
        const Vec gate = line.part[v] + bias.part[v];
        Vec value = p.activation.gate(gate).value;
        if (p.pre) p.typed(p.pre).store(row * p.projected() + unit, gate, left);
        if (p.gated) {
          const Vec up = line.part[v + vectors] + bias.part[v + vectors];
          if (p.pre) p.typed(p.pre).store(row * p.projected() + p.hidden + unit, up, left);
          value *= p.activation.linear(up);
        }
        value *= p.dropout(row, unit) * p.scores[row];
        operand(p.activations).store(row * p.hidden + unit, value, left);
      }
    };
    if (p.by_torch) {
      return given_product(block.count, activate, [&](i64 r, int v) {
        return p.typed(p.by_torch).load(projection_of(block.first + r, column, v), weights.lanes(v));
      });
    }
    if (p.decodes()) return unpacked_product(block.count, token, weights, activate);
    product(block.count, token, weights, next, touch, activate);
  });
}

// out[token] = sum over the token's rows of rows[row] @ the expert's [depth, D] matrix, of which
// weights_of(expert, first column) is a panel. A task owns one panel of columns for a range of
// tokens, and goes through the experts in order.
template <bool MayDecode, class WeightsOf>
void project_and_combine(const Problem& p, const void* rows, i64 depth, void* out, const WeightsOf& weights_of) {
  const i64 panels = ceil_div(p.width, kPanel);
  const i64 ranges = std::min(ceil_div(4 * p.threads, panels), ceil_div(p.num_tokens, kBlockRows));
  parallel_for(p.threads, panels * ranges, [&](i64 index) {
    const i64 column = index % panels * kPanel, range = index / panels;
    const i64 begin = p.num_tokens * range / ranges, end = p.num_tokens * (range + 1) / ranges;
    std::vector<Block> blocks;
    for (i64 e = 0; e < p.num_experts; ++e) {
      const int32_t *from = p.tokens + p.offsets[e], *to = p.tokens + p.offsets[e + 1];
      add_blocks(blocks, e, std::lower_bound(from, to, begin) - p.tokens,
                 std::lower_bound(from, to, end) - p.tokens);
    }
    thread_local Scratch<Line> memory;
    Line* sums = memory.take(end - begin);
    std::fill_n(sums, end - begin, Line{});
    for (size_t at = 0; at < blocks.size(); ++at) {
      const Block &block = blocks[at], &next = blocks[std::min(at + 1, blocks.size() - 1)];
      const auto row = [&](i64 r) { return operand(rows) + (block.first + r) * depth; };
      const auto sum_of = [&](i64 r) { return sums + (p.tokens[block.first + r] - begin); };
      const auto add = [&](i64 r, const Line& line) {
        Line* sum = sum_of(r);
        for (int v = 0; v < kPanelVectors; ++v) sum->part[v] += line.part[v];
      };
      if constexpr (MayDecode) {
        if (p.decodes()) {
          unpacked_product(block.count, row, weights_of(block.expert, column), add);
          continue;
        }
      }
      product(block.count, row, weights_of(block.expert, column), weights_of(next.expert, column),
              [&](i64 r, Prefetches& soon) { soon.add(sum_of(r), kPanel); }, add);
    }
    for (i64 token = begin; token < end; ++token) {
      store_line(p.typed(out) + (token * p.width + column), sums[token - begin], p.width - column);
    }
  });
}

// With G = grad[token] @ w_out, a score's gradient is G . activation, so the experts' outputs are
// never needed. Fills grad_pre, grad_scores and the activations.
void activation_gradient(const Backward& p) {
  const i64 panels = ceil_div(p.hidden, kPanel), used_rows = p.offsets[p.num_experts];
  std::vector<float> score_parts(used_rows * panels);
  const auto weights_of = [&](i64 expert, i64 column) {
    return across(p.typed(p.w_out), expert, p.width, p.hidden, column);
  };
  for_each_hidden_tile(p, kPanel, weights_of, [&](Block block, i64 column, const auto& weights, const auto& next) {
    const auto touch = [&](i64 r, Prefetches& soon) {
      p.expect_projection(p.typed(p.pre), block.first + r, column, weights.width(), soon);
      p.expect_projection(operand(p.grad_pre), block.first + r, column, weights.width(), soon);
      soon.add(operand(p.activations) + ((block.first + r) * p.hidden + column), weights.width());
    };
    const auto differentiate = [&](i64 r, const Line& grad_hidden) {
      const i64 row = block.first + r;
      const Array pre = p.typed(p.pre) + row * p.projected();
      const Array grad_pre = operand(p.grad_pre) + row * p.projected();
      Vec score_part = {};
      for (i64 v = 0, unit = column; v < kPanelVectors && unit < p.hidden; ++v, unit += kLanes) {
        const i64 left = p.hidden - unit;
        const Point gate = p.activation.gate(pre.load(unit, left));
        const Vec linear = p.gated ? pre.load(p.hidden + unit, left) : splat(1), up = p.activation.linear(linear);
        const Vec kept = p.dropout(row, unit), value = gate.value * up * kept;
        const Vec grad_value = grad_hidden.part[v] * kept * p.scores[row];
        score_part += grad_hidden.part[v] * value;
        operand(p.activations).store(row * p.hidden + unit, value * p.scores[row], left);
        grad_pre.store(unit, grad_value * up * gate.slope, left);
        if (p.gated) grad_pre.store(p.hidden + unit, p.activation.linear_gradient(linear, grad_value * gate.value), left);
      }
      score_parts[column / kPanel * used_rows + row] = sum_lanes(score_part);
    };
    if (p.by_torch) {
      return given_product(block.count, differentiate, [&](i64 r, int v) {
        return p.typed(p.by_torch).load((block.first + r) * p.hidden + column + v * kLanes, p.hidden - column - v * kLanes);
      });
    }
    product(block.count, [&](i64 r) { return p.token_of(p.grad, block.first + r); }, weights, next, touch, differentiate);
  });
  for (i64 panel = 0; panel < panels; ++panel) {
    for (i64 row = 0; row < used_rows; ++row) p.grad_scores[row] += score_parts[panel * used_rows + row];
  }
}

// out[expert] (+)= sum over the expert's rows of the outer product of left(row) and right(row).
template <class Left, class Right>
void weight_gradient(const Problem& p, const WeightGradient& out, i64 height, i64 width, const Left& left,
                     const Right& right) {
  // The transposed rows take most of the L2 cache, and each panel is packed once for all of them.
  constexpr i64 kHeight = 144 * std::clamp<i64>(kL2Bytes >> 18, 1, 8), kPanels = 512 / kPanel, kDepth = 320;
  constexpr i64 kStride = kDepth / kLanes + 1;  // an odd stride spreads rows over the cache's sets
  const i64 down = ceil_div(height, kHeight), across = ceil_div(width, kPanels * kPanel);
  const i64 step = ceil_div(ceil_div(height, down), kLanes) * kLanes;
  parallel_runs(p.threads, p.num_experts * down * across, [&](i64 index) {
    const i64 expert = index / (down * across), top = index / across % down * step;
    const i64 count = std::min(step, height - top), first_column = index % across * kPanels * kPanel;
    const i64 panels = std::min(kPanels, ceil_div(width - first_column, kPanel));
    const i64 begin = p.offsets[expert], end = p.offsets[expert + 1];
    if (begin == end && out.add) return;
    thread_local Scratch<Vec> transposed_memory;
    thread_local Scratch<Panel> panel_memory;
    thread_local Scratch<Line> sum_memory;
    Vec* transposed = transposed_memory.take(kHeight * kStride);
    Panel& panel = *panel_memory.take(1);
    Line* sums = sum_memory.take(kPanels * kHeight);
    const float* rows[kHeight];
    for (i64 i = 0; i < count; ++i) rows[i] = reinterpret_cast<const float*>(transposed + i * kStride);
    // An idle expert makes one pass of depth 0, which stores exact zeros.
    const i64 passes = std::max<i64>(ceil_div(end - begin, kDepth * kPerWord), 1);
    for (i64 pass = 0; pass < passes; ++pass) {
      const i64 first = begin + (end - begin) * pass / passes;
      const i64 depth = begin + (end - begin) * (pass + 1) / passes - first;
      const Piece piece{0, ceil_div(depth, kPerWord), pass == 0, pass == passes - 1};
      const auto left_row = [&](i64 d) { return left(first + d) + top; };
      for (i64 word = 0; word < piece.depth; word += kLanes) {
        transpose_into([&](i64 i) -> Vec& { return transposed[i * kStride + word / kLanes]; }, count,
                       piece.depth - word,
                       [&](i64 lane, i64 i) { return words_across(left_row, word + lane, depth, i, count - i); });
      }
      const auto right_from = [&](i64 column) {
        return Across{depth, width - column, [&, column](i64 d) { return right(first + d) + column; }};
      };
      for (i64 n = 0, column = first_column; n < panels; ++n, column += kPanel) {
        const auto now = right_from(column), next = right_from(column + kPanel);
        const auto target = [&](i64 i) { return Array(out.data, out.dtype) + ((expert * height + top + i) * width + column); };
        const auto write = [&](i64 i, Line line) {
          for (int v = 0; out.add && v < kPanelVectors; ++v) line.part[v] += target(i).load(v * kLanes, now.width() - v * kLanes);
          store_line(target(i), line, now.width());
        };
        now.pack(panel, 0, depth);
        multiply_piece(
            rows, count, piece, panel, now.width(), sums + (passes > 1 ? n * kHeight : 0),
            [&](Share share, Prefetches& soon) { next.expect(0, n + 1 < panels ? depth : 0, share, soon); },
            [&](i64 i, Prefetches& soon) { soon.add(target(i), now.width()); }, write);
      }
    }
  });
}

void sum_bias_gradients(const Backward& p) {
  const i64 width = p.projected(), parts = ceil_div(width, kLanes);
  parallel_for(p.threads, p.num_experts * parts, [&](i64 index) {
    const i64 expert = index / parts, column = index % parts * kLanes, end = p.offsets[expert + 1];
    Vec total = {};
    // Summing in two levels keeps the rounding error of a crowded expert small.
    for (i64 first = p.offsets[expert]; first < end; first += kBlockRows) {
      Vec sum = {};
      for (i64 row = first; row < std::min(first + kBlockRows, end); ++row) {
        sum += operand(p.grad_pre).load(row * width + column, width - column);
      }
      total += sum;
    }
    p.typed(p.grad_b_in).store(expert * width + column, total, width - column);
  });
}

void forward(const Forward& p) {
  project_in(p);
  if (!p.y) return;
  project_and_combine<true>(p, p.activations, p.hidden, p.y, [&](i64 expert, i64 column) {
    const Array corner = p.typed(p.w_out) + (expert * p.width + column) * p.hidden;
    return Along{p.hidden, [&, column](int v) { return p.width - column - v * kLanes; },
                 [&, corner](int v, i64 lane) { return corner + (v * kLanes + lane) * p.hidden; }};
  });
}

void backward(const Backward& p) {
  activation_gradient(p);
  const i64 projected = p.projected();
  if (p.grad_w_out.data) {
    weight_gradient(
        p, p.grad_w_out, p.width, p.hidden, [&](i64 row) { return p.token_of(p.grad, row); },
        [&](i64 row) { return operand(p.activations) + row * p.hidden; });
  }
  if (p.grad_w_in.data) {
    weight_gradient(
        p, p.grad_w_in, projected, p.width, [&](i64 row) { return operand(p.grad_pre) + row * projected; },
        [&](i64 row) { return p.token_of(p.x, row); });
  }
  if (p.grad_b_in) sum_bias_gradients(p);
  if (p.grad_x) {
    project_and_combine<false>(p, p.grad_pre, projected, p.grad_x, [&](i64 expert, i64 column) {
      return across(p.typed(p.w_in), expert, projected, p.width, column);
    });
  }
}

}  // namespace

EXPORT int experts_sort(const Sort* p) {
  return status_of([&] { sort_choices(p->experts, p->count, p->num_experts, p->rows, p->choices, p->offsets); });
}

EXPORT int experts_forward(const Forward* problem) {
  return status_of([&] { forward(*problem); });
}

EXPORT int experts_backward(const Backward* problem) {
  return status_of([&] { backward(*problem); });
}
