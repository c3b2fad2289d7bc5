// Attention in which each query token has its own list of key blocks for each key head.
//
// A task takes a run of tokens and sorts their choices by block, as tokens are sorted by expert. Each
// block then meets all the queries that chose it in dense tiles.
#include <numeric>

#include "attention_tile.h"
#include "wavefront.h"

namespace {

// A run is long enough to give each block about so many rows, unless its sums would outgrow the caches.
constexpr i64 kRowsPerBlock = 192, kFewestRows = 1024, kMostRows = 16384;

// The fields are in the order in which selected.py passes them. See `Selection`.
struct Selected : Problem {
  i64 choices, num_blocks;
  const int32_t *blocks, *starts, *positions;
};

struct Memory {
  Queries queries;
  Keys keys;
  Tile tile;
  std::vector<Vec> totals;
  std::vector<LogSum> states;
  std::vector<float> deltas;
  std::vector<int32_t> offsets, tokens;
};

// One task: the tokens from `first` to `end`, in the heads of one key head. A row is a token in one head.
class Run {
 public:
  Run(const Selected& p, i64 stream, i64 first, i64 end)
      : p(p), group(p.heads_per_key), sequence(stream / p.key_heads()), key_head(stream % p.key_heads()),
        first(first), count(end - first), width(vectors_of(p.grad ? p.dim : p.value_dim)),
        starts(p.starts + sequence * (p.num_blocks + 1)), m(*memory_.take(1)) {
    sort_by_block(p.blocks + (stream * p.queries + first) * p.choices);
    m.totals.assign(count * group * width, Vec{});
    m.states.assign(count * group, LogSum{kHidden, 0});
    m.deltas.assign(count * group, 0);
    for (i64 g = 0; p.grad && g < group; ++g) {
      for (i64 t = 0; t < count; ++t) m.states[t * group + g] = p.lse[row_of(t, g)], m.deltas[t * group + g] = p.delta(row_of(t, g));
    }
  }

  // `turn` is null in the forward pass.
  void attend(Turn* turn) {
    for (i64 block = next_block(0), following; block < p.num_blocks; block = following) {
      following = next_block(block + 1);
      if (turn) turn->pass(starts[block]);
      load_keys(block);
      const i64 end = m.offsets[block + 1] * group;
      for (i64 top = m.offsets[block] * group; top < end; top += kQueries) {
        const i64 bottom = std::min(top + kQueries, end);
        load_queries(top, bottom);
        m.tile.soon.clear();
        if (top == m.offsets[block] * group) m.keys.expect_gradients(p, m.tile.soon);
        expect_queries(bottom);
        if (bottom == end && following < p.num_blocks) {
          for (i64 at = starts[following]; at < starts[following + 1]; ++at) Keys::expect(p, sequence, key_head, at, m.tile.soon);
        }
        if (turn) {
          m.tile.backward(p, m.queries, m.keys, [&] { turn->wait_for(starts[block + 1] - 1); });
        } else {
          m.tile.forward(p, m.queries, m.keys);
          for (i64 r = 0; r < bottom - top; ++r) m.states[rows_[r]] = {m.queries.peak.each[r], m.queries.rest.each[r]};
        }
      }
    }
    store();
  }

 private:
  i64 row_of(i64 token, i64 g) const { return p.query_row(sequence, key_head * group + g, first + token); }

  i64 next_block(i64 block) const {
    while (block < p.num_blocks && m.offsets[block] == m.offsets[block + 1]) ++block;
    return block;
  }

  void sort_by_block(const int32_t* chosen) {
    m.offsets.assign(p.num_blocks + 2, 0);
    for (i64 at = 0; at < count * p.choices; ++at) {
      if (chosen[at] >= 0) ++m.offsets[chosen[at] + 2];
    }
    std::partial_sum(m.offsets.begin(), m.offsets.end(), m.offsets.begin());
    m.tokens.resize(m.offsets.back());
    for (i64 t = 0; t < count; ++t) {
      for (i64 at = t * p.choices; at < (t + 1) * p.choices; ++at) {
        if (chosen[at] >= 0) m.tokens[m.offsets[chosen[at] + 1]++] = t;
      }
    }
  }

  void load_keys(i64 block) {
    int32_t positions[kKeys];
    i64 size = 0;
    for (i64 at = starts[block]; at < starts[block + 1]; ++at) {
      if (!p.is_padding(sequence, at)) positions[size++] = at;
    }
    m.keys.load(p, sequence, key_head, 0, positions, size);
  }

  // visit(token, head in the group) for these sorted rows.
  template <class Visit>
  INLINE void each_row(i64 top, i64 bottom, const Visit& visit) const {
    for (i64 at = top / group, g = top % group; top < bottom; ++top) {
      visit(m.tokens[at], g);
      if (++g == group) g = 0, ++at;
    }
  }

  void load_queries(i64 top, i64 bottom) {
    m.queries.start(p);
    each_row(top, bottom, [&](i64 t, i64 g) {
      const i64 row = rows_[m.queries.count] = t * group + g;
      m.queries.add(p, sequence, key_head * group + g, first + t, p.positions[first + t], m.states[row], m.deltas[row], &m.totals[row * width]);
    });
    m.queries.finish(p);
  }

  void expect_queries(i64 top) {
    each_row(top, std::min<i64>(top + kQueries, m.tokens.size() * group), [&](i64 t, i64 g) {
      Queries::expect(p, sequence, key_head * group + g, first + t, m.tile.soon);
      m.tile.soon.add(&m.totals[(t * group + g) * width], width * kLanes);
    });
  }

  void store() const {
    for (i64 g = 0; g < group; ++g) {
      for (i64 t = 0, row = g; t < count; ++t, row += group) {
        if (p.grad) {
          store_row(Array(p.grad_q, p.dtype) + row_of(t, g) * p.dim, &m.totals[row * width], p.dim, 1);
        } else {
          store_output(p, row_of(t, g), &m.totals[row * width], m.states[row].peak, m.states[row].rest);
        }
      }
    }
  }

  const Selected& p;
  const i64 group, sequence, key_head, first, count, width;
  const int32_t* starts;
  Memory& m;
  i64 rows_[kQueries];
  static inline thread_local Scratch<Memory> memory_;
};

// Where the runs begin. A later token has more blocks to choose from. The threads have no say.
std::vector<i64> cut_into_runs(const Selected& p) {
  std::vector<i64> bounds{0};
  while (bounds.back() < p.queries) {
    const i64 blocks = p.causal ? p.positions[bounds.back()] / p.block : p.num_blocks;
    const i64 rows = std::clamp(kRowsPerBlock * blocks / std::max<i64>(p.choices, 1), kFewestRows, kMostRows);
    bounds.push_back(std::min(bounds.back() + ceil_div(rows, p.heads_per_key), p.queries));
  }
  return bounds;
}

}  // namespace

EXPORT int selected_attention(const Selected* p) {
  return status_of([&] {
    const std::vector<i64> bounds = cut_into_runs(*p);
    const i64 runs = bounds.size() - 1, streams = p->batch * p->key_heads();
    const auto run = [&](i64 index, Turn* turn) { Run(*p, index / runs, bounds[index % runs], bounds[index % runs + 1]).attend(turn); };
    if (!p->grad) return parallel_for(p->threads, streams * runs, [&](i64 index) { run(index, nullptr); });
    std::vector<i64> starts(streams + 1);
    for (i64 stream = 0; stream <= streams; ++stream) starts[stream] = stream * runs;
    in_wavefronts(p->threads, starts, [&](i64 index, Turn& turn) { run(index, &turn); });
  });
}
