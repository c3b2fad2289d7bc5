// Threads, and the scratch memory that each one reuses.
#pragma once

#include <atomic>
#include <new>
#include <thread>
#include <vector>

#include "simd.h"

// Runs task(0) ... task(count - 1) in any order. No result may depend on which thread ran what.
template <class Task>
void parallel_for(i64 threads, i64 count, const Task& task) {
  std::atomic<i64> next{0};
  std::atomic<bool> out_of_memory{false};
  const auto work = [&] {
    try {
      for (i64 index; (index = next++) < count;) task(index);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };
#if defined(_OPENMP)
#pragma omp parallel num_threads(threads) if (count > 1 && threads > 1)
  work();
#else
  std::vector<std::thread> helpers;
  for (i64 i = 1; i < std::min(threads, count); ++i) helpers.emplace_back(work);
  work();
  for (auto& helper : helpers) helper.join();
#endif
  if (out_of_memory) throw std::bad_alloc();
}

// The same, where a thread takes runs of neighbouring tasks, which shorten towards the end. So it
// can mostly fetch ahead for index + 1, and two threads seldom fault in the same page.
template <class Task>
void parallel_runs(i64 threads, i64 count, const Task& task) {
  std::vector<i64> starts{0};
  while (starts.back() < count) starts.push_back(starts.back() + ceil_div(count - starts.back(), 4 * threads));
  parallel_for(threads, starts.size() - 1, [&](i64 run) {
    for (i64 index = starts[run]; index < starts[run + 1]; ++index) task(index);
  });
}

// Declare it `thread_local`: it grows to the largest request, and stays in that thread's cache.
template <class T>
class Scratch {
 public:
  T* take(i64 count) {
    if (static_cast<i64>(items_.size()) < count) items_.resize(count);
    return items_.data();
  }

 private:
  std::vector<T> items_;
};

// The body of an exported function: 0 on success, 1 when memory ran out.
template <class Body>
int status_of(const Body& body) {
  try {
    body();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

#define EXPORT extern "C" __attribute__((visibility("default")))
