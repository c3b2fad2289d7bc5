// Block-sparse attention over a schedule (see schedule.py), in which each task owns some queries.
//
// A task lists the keys of all its live blocks, leaves out those that none of its queries sees, and
// works through the list a chunk at a time. So small blocks fill a tile as well as large ones do.
#include <numeric>
#include <tuple>

#include "attention_tile.h"
#include "wavefront.h"

namespace {

constexpr i64 kChunk = 64, kMaxBlock = 128;

// The fields of these structs are in the order in which attention.py passes them.
struct Task {
  i64 batch, head, start, end, origin, low, high, shift, first_entry, end_entry, target;
};

struct Scheduled : Problem {
  i64 num_tasks;
  const Task* tasks;
  const int32_t* blocks;
};

struct Memory {
  Queries queries[kMaxBlock / kQueries];
  Keys keys;
  Tile tile;
  Matrix<kMaxBlock, kMaxDim> totals;
  std::vector<int32_t> visited;
};

void list_keys(const Scheduled& p, const Task& task, std::vector<int32_t>& visited) {
  visited.clear();
  for (i64 entry = task.first_entry; entry < task.end_entry; ++entry) {
    const i64 start = task.origin + p.blocks[entry] * p.block;
    for (i64 at = start; at < std::min({start + p.block, task.high, p.causal ? task.end : p.keys}); ++at) {
      const bool is_near = !p.window || (task.start - at < p.window && at - task.end + 1 < p.window);
      if ((is_near || at - task.origin < p.first_tokens) && !p.is_padding(task.batch, at)) visited.push_back(at);
    }
  }
}

// `turn` is null in the forward pass. `following` is the task that this thread will probably take next.
void attend(const Scheduled& p, const Task& task, const Task& following, Turn* turn) {
  thread_local Scratch<Memory> memory;
  Memory& m = *memory.take(1);
  const i64 count = task.end - task.start, tiles = ceil_div(count, kQueries), key_head = task.head / p.heads_per_key;
  const i64 width = turn ? p.dim : p.value_dim;
  m.totals.set_width(width);
  std::fill_n(m.totals.values, count * m.totals.stride, Vec{});
  for (i64 t = 0; t < tiles; ++t) {
    m.queries[t].start(p);
    for (i64 r = t * kQueries; r < std::min(count, (t + 1) * kQueries); ++r) {
      const i64 query = task.start + r - task.shift, row = p.query_row(task.batch, task.head, query);
      const LogSum state = turn ? p.lse[row] : LogSum{kHidden, 0};
      m.queries[t].add(p, task.batch, task.head, query, task.start + r, state, turn ? p.delta(row) : 0, m.totals[r]);
    }
    m.queries[t].finish(p);
  }
  list_keys(p, task, m.visited);
  const i64 visited = m.visited.size();
  for (i64 done = 0; done < visited; done += kChunk) {
    const i64 end = std::min(done + kChunk, visited);
    m.keys.load(p, task.batch, key_head, task.origin, &m.visited[done], end - done);
    Soon& soon = m.tile.soon;
    soon.clear();
    m.keys.expect_gradients(p, soon);
    for (i64 at = end; at < std::min(end + kChunk, visited); ++at) Keys::expect(p, task.batch, key_head, m.visited[at], soon);
    for (i64 at = following.start; end == visited && at < following.end; ++at) {
      Queries::expect(p, following.batch, following.head, at - following.shift, soon);
      if (turn) soon.add(p.like_out(p.out, p.query_row(following.batch, following.head, at - following.shift)), p.value_dim);
    }
    if (turn) turn->pass(m.visited[done]);
    for (i64 t = 0; t < tiles; ++t) {
      if (turn) {
        m.tile.backward(p, m.queries[t], m.keys, [&] { turn->wait_for(m.visited[end - 1]); });
      } else {
        m.tile.forward(p, m.queries[t], m.keys);
      }
    }
  }
  for (i64 r = 0; r < count; ++r) {
    const Queries& own = m.queries[r / kQueries];
    if (turn) {
      store_row(Array(p.grad_q, p.dtype) + (task.target + r) * p.dim, m.totals[r], p.dim, 1);
    } else {
      store_output(p, task.target + r, m.totals[r], own.peak.each[r % kQueries], own.rest.each[r % kQueries]);
    }
  }
}

void backward(const Scheduled& p) {
  const auto stream = [&](const Task& task) { return task.batch * p.key_heads() + task.head / p.heads_per_key; };
  const auto place = [&](const Task& task) { return std::tuple(stream(task), task.start, task.head, task.first_entry); };
  std::vector<Task> tasks(p.tasks, p.tasks + p.num_tasks);
  std::sort(tasks.begin(), tasks.end(), [&](const Task& a, const Task& b) { return place(a) < place(b); });
  std::vector<i64> starts(p.batch * p.key_heads() + 1);
  for (const Task& task : tasks) ++starts[stream(task) + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  in_wavefronts(p.threads, starts, [&](i64 i, Turn& turn) { attend(p, tasks[i], tasks[std::min(i + 1, p.num_tasks - 1)], &turn); });
}

}  // namespace

EXPORT int attention_forward(const Scheduled* p) {
  return status_of([&] {
    parallel_runs(p->threads, p->num_tasks, [&](i64 i) { attend(*p, p->tasks[i], p->tasks[std::min(i + 1, p->num_tasks - 1)], nullptr); });
  });
}

EXPORT int attention_backward(const Scheduled* p) {
  return status_of([&] { backward(*p); });
}
