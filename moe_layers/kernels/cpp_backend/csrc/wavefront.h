// Tasks that add to the gradients of the same keys, in an order that no number of threads changes.
//
// A stream is the tasks of one key head. Each goes through its keys in rising positions, and adds
// to a key only once all earlier tasks of its stream have passed it. So the backward pass needs
// five matmuls, where separate passes for the queries and the keys would need seven.
#pragma once

#include <limits>

#include "threads.h"

class Turn {
 public:
  using Mark = std::atomic<i64>;  // this task and all before it are done with the keys below it
  static constexpr i64 kEnd = std::numeric_limits<i64>::max();

  Turn(const Mark* before, Mark& own) : before_(before), own_(own) {}
  ~Turn() { wait_for(kEnd - 1), pass(kEnd); }

  void wait_for(i64 key) const {
    while (allowed() <= key) std::this_thread::yield();
  }

  void pass(i64 next_key) { own_.store(std::min(next_key, allowed()), std::memory_order_release); }

 private:
  i64 allowed() const { return before_ ? before_->load(std::memory_order_acquire) : kEnd; }

  const Mark* before_;
  Mark& own_;
};

// Runs task(index, turn) for each index. Stream s has those from starts[s] to starts[s + 1].
template <class Task>
void in_wavefronts(i64 threads, const std::vector<i64>& starts, const Task& task) {
  const i64 streams = starts.size() - 1;
  std::vector<Turn::Mark> marks(starts.back());
  const auto run = [&](i64 stream, i64 index) {
    Turn turn(index > starts[stream] ? &marks[index - 1] : nullptr, marks[index]);
    task(index, turn);
  };
  if (streams % threads == 0 || streams >= 8 * threads) {  // a thread for each stream never waits
    return parallel_for(threads, streams, [&](i64 stream) {
      for (i64 index = starts[stream]; index < starts[stream + 1]; ++index) run(stream, index);
    });
  }
  // Tasks start in this order, so the one that another waits for is always running.
  i64 longest = 0;
  for (i64 stream = 0; stream < streams; ++stream) longest = std::max(longest, starts[stream + 1] - starts[stream]);
  parallel_for(threads, longest * streams, [&](i64 at) {
    const i64 stream = at % streams, index = starts[stream] + at / streams;
    if (index < starts[stream + 1]) run(stream, index);
  });
}
