// Copies tokens into their rows, and sums each token's rows. See kernels/ops/combine.py.
#include "threads.h"

namespace {

struct Problem {
  i64 threads;
  Dtype dtype;
  i64 tokens, slots_per_token, rows, width;
  const int32_t* slots;
  void *per_token, *per_row;
};

constexpr i64 kTaskElements = 1 << 15;

// Calls visit(the token's elements, the starts of its rows) for every token.
template <class Visit>
void for_each_token(const Problem& p, const Visit& visit) {
  const i64 per_task = ceil_div(kTaskElements, p.width);
  parallel_runs(p.threads, ceil_div(p.tokens, per_task), [&](i64 task) {
    std::vector<Array> rows;
    for (i64 token = task * per_task; token < std::min(p.tokens, (task + 1) * per_task); ++token) {
      rows.clear();
      for (i64 slot = 0; slot < p.slots_per_token; ++slot) {
        const i64 row = p.slots[token * p.slots_per_token + slot];
        if (0 <= row && row < p.rows) rows.push_back(Array(p.per_row, p.dtype) + row * p.width);
      }
      visit(Array(p.per_token, p.dtype) + token * p.width, rows);
    }
  });
}

}  // namespace

EXPORT int spread(const Problem* problem) {
  return status_of([&] {
    for_each_token(*problem, [width = problem->width](Array token, const std::vector<Array>& rows) {
      for (const Array& row : rows) std::memcpy(row.data, token.data, token.address(width) - token.address(0));
    });
  });
}

EXPORT int combine(const Problem* problem) {
  return status_of([&] {
    for_each_token(*problem, [width = problem->width](Array token, const std::vector<Array>& rows) {
      for (i64 column = 0; column < width; column += kLanes) {
        Vec sum{};
        for (const Array& row : rows) sum += row.load(column, width - column);
        token.store(column, sum, width - column);
      }
    });
  });
}
