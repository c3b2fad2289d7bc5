// Memory that will be needed soon. A product asks for it line by line while it multiplies, since
// many requests at once would stall it as the misses themselves do.
#pragma once

#include "simd.h"

template <i64 Room>
class PrefetchList {
 public:
  // What does not fit is left out: the product could not have asked for it in time.
  INLINE void add(Array first, i64 count) {
    const char* end = first.address(count);
    for (const char* line = first.address(0); line < end && size_ < Room; line += 64) lines_[size_++] = line;
  }

  INLINE void clear() { size_ = done_ = 0; }

  INLINE void request() {
    if (done_ < size_) __builtin_prefetch(lines_[done_++], 0, 2);
  }

 private:
  const char* lines_[Room];
  i64 size_ = 0, done_ = 0;
};

using Prefetches = PrefetchList<4 * kPanelVectors * kLanes>;

// The part of some list that falls to the rows from `top` to `bottom` of `rows`.
struct Share {
  i64 top, bottom, rows;
  i64 begin(i64 length) const { return length * top / rows; }
  i64 end(i64 length) const { return length * bottom / rows; }
};
