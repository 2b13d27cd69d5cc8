// Attention that holds the scores of one block of queries and keys at a time. Queries come already scaled.
// Results lie as [batch, position, head, element].

constexpr f32 HIDDEN = -__builtin_inff();
// 2^x within a half of 0, to 1e-7, from the highest power down.
constexpr f32 POWERS[] = {0.00132647273f, 0.00967151305f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};

// The vectors that go through each step together, since one alone would leave the processor waiting for its results.
constexpr i64 ABREAST = 4;
#define EACH_ABREAST(j) _Pragma("GCC unroll 4") for (i64 j = 0; j < ABREAST; ++j)

// exp(x) in place, for an x that is not positive. What would be denormal is zero.
INLINE void decay(vf32 (&x)[ABREAST]) {
  const vf32 whole = splat(0x1.8p23f + 127), log2e = splat(1.44269504f);
  vf32 shifted[ABREAST], sum[ABREAST];
  EACH_ABREAST(j) x[j] = larger(splat(-88.0f), x[j]);
  EACH_ABREAST(j) shifted[j] = fused(x[j], log2e, whole);
  EACH_ABREAST(j) x[j] = fused(x[j], log2e, whole - shifted[j]);
  EACH_ABREAST(j) sum[j] = fused(splat(POWERS[0]), x[j], splat(POWERS[1]));
#pragma GCC unroll 4
  for (int term = 2; term < 6; ++term) EACH_ABREAST(j) sum[j] = horner(sum[j], x[j], splat(POWERS[term]));
  EACH_ABREAST(j) x[j] = sum[j] * vf32(vu32(shifted[j]) << 23);
}

// L queries and S keys of D elements, for each of H heads. A block has at most R queries and C keys.
template <i64 H, i64 L, i64 S, i64 D, i64 R, i64 C, bool CAUSAL, bool MASKED> struct Attention {
  static constexpr i64 V = vectors_in(D), WIDE = V * W, N = tile_vectors(V), PITCH = C + 16;
  typedef Blocks<TILE_VECTORS, WIDE, 1, PANEL, WIDE * PANEL, PITCH> Scores;
  typedef Blocks<N, PITCH, 1, WIDE, N * W, WIDE> ByRows;
  typedef Blocks<N, 1, PITCH, WIDE, N * W, WIDE> ByColumns;
  struct Span { i64 first, last; };

  // Of a block of keys from `left` on, how many the query may see.
  INLINE i64 seen(i64 query, i64 left) { return least(C, (CAUSAL ? least(query + 1, S) : S) - left); }

  // Sets the scores to the mask, and gives the whole panels between which some are not hidden.
  template <class Mask> INLINE Span start(f32* scores, i64 top, i64 rows, i64 left, Mask mask) {
    const i64 keys = seen(top + rows - 1, left);
    if (keys <= 0) return {0, 0};
    if (!MASKED) return {0, round_up(keys, PANEL)};
    Span span{C, 0};
    for (i64 v = 0; v < vectors_in(round_up(keys, PANEL)); ++v) {
      vi32 shown = {};
      for (i64 r = 0; r < round_up(rows, 2); ++r) {
        const vf32 x = r < rows && v * W < keys ? mask(top + r, left / W + v) : splat(HIDDEN);
        store(scores + r * PITCH + v * W, x), shown |= x != HIDDEN;
      }
      if (any(shown)) span = {least(span.first, v * W / PANEL * PANEL), round_up(v * W + 1, PANEL)};
    }
    return span.last ? span : Span{0, 0};
  }

  INLINE void hide(f32* row, i64 visible, Span span) {
    const i64 end = span.first + round_up(span.last - span.first, ABREAST * W);
    for (i64 k = visible < span.first ? span.first : least(visible, span.last) / W * W; k < end; k += W)
      store(row + k, op_where(IOTA < i32(least(visible, span.last) - k), load(row + k), splat(HIDDEN)));
  }

  INLINE f32 highest(const f32* row, Span span, f32 so_far) {
    vf32 high[ABREAST];
    EACH_ABREAST(j) high[j] = splat(so_far);
    for (i64 k = span.first; k < span.last; k += ABREAST * W) EACH_ABREAST(j) high[j] = larger(load(row + k + j * W), high[j]);
    return across(larger(larger(high[0], high[1]), larger(high[2], high[3])), [](vf32 a, vf32 b) { return larger(a, b); });
  }

  // Turns a row of scores into weights under a new peak, and scales what has been summed under the old one to match.
  template <class Keep> INLINE void weigh(f32* row, Span span, f32 old, f32 peak, f32* total, f32* sum, Keep keep) {
    const f32 shift = peak == HIDDEN ? 0 : peak;
    vf32 added = load(total), x[ABREAST];
    if (S > C && peak != old && old != HIDDEN) {
      const vf32 factor = op_exp(splat(old - shift));
      added *= factor;
      for (i64 v = 0; v < V; ++v) store(sum + v * W, load(sum + v * W) * factor);
    }
    for (i64 k = span.first; k < span.last; k += ABREAST * W) {
      EACH_ABREAST(j) x[j] = load(row + k + j * W) - shift;
      decay(x);
      added += (x[0] + x[1]) + (x[2] + x[3]);
      EACH_ABREAST(j) store(row + k + j * W, x[j] * keep(u64(k) / W + j));
    }
    store(total, added);
  }

  INLINE void put(f32* to, i64 v, vf32 x) { store(to + v * W, x, D % W ? least(W, D - v * W) : W); }

  // With few queries, copying the keys would cost more than using them.
  template <class Key> INLINE void score_in_place(f32* row, const f32* query, Span span, i64 keys, Key key) {
    for (i64 k = span.first; k < least(span.last, keys); k += W) {
      vf32 dots[W] = {};
#pragma GCC unroll 16
      EACH_LANE(l) {
        const i64 own = S % W ? least(k + l, keys - 1) : k + l;
#pragma GCC unroll 8
        for (i64 v = 0; v < V; ++v) dots[l] = fused(load(query + v * W), trimmed<D>(key(own, v), v), dots[l]);
      }
      store(row + k, across_each(dots, [](vf32 a, vf32 b) { return a + b; }) + (MASKED ? load(row + k) : vf32{}));
    }
  }

  template <class Value> INLINE void sum_in_place(f32* sum, const f32* row, i64 first, i64 last, Value value) {
    constexpr i64 G = tile_vectors(V, 8);
    for (i64 v = 0; v < V; v += G) {
      vf32 sums[G] = {};
      for (i64 k = first; k < last; ++k) {
#pragma GCC unroll 8
        for (i64 g = 0; g < G; ++g) sums[g] = fused(splat(row[k]), value(k, v + g), sums[g]);
      }
#pragma GCC unroll 8
      for (i64 g = 0; g < G; ++g) store(sum + (v + g) * W, load(sum + (v + g) * W) + sums[g]);
    }
  }
};

// A task has R queries of one head, and every PARTS-th block of its keys. Each part has results of its own.
// `peaks` and `totals` are the highest score and the sum of exp(score - peak).
template <i64 H, i64 L, i64 S, i64 D, i64 R, i64 C, bool CAUSAL, bool MASKED, i64 PARTS, bool IN_PLACE, class Query, class Key,
          class Value, class Mask, class Keep, class Reach>
INLINE void attend(i64 begin, i64 end, Query query, Key key, Value value, Mask mask, Keep keep, Reach reach, f32* result,
                   f32* peaks, f32* totals) {
  typedef Attention<H, L, S, D, R, C, CAUSAL, MASKED> A;
  constexpr i64 V = A::V, WIDE = A::WIDE, PITCH = A::PITCH, BLOCKS = (L + R - 1) / R, STRIP = 24;
  alignas(64) f32 queries[R * WIDE], sums[R * WIDE], keys[C * WIDE], values[(C + 1) * WIDE], scores[STRIP * PITCH];
  alignas(64) f32 partial[R * W];
  for (i64 task = begin; task < end; ++task) {
    const i64 part = task % PARTS, b = task / PARTS / BLOCKS / H, h = task / PARTS / BLOCKS % H, own = b * PARTS + part;
    const i64 top = task / PARTS % BLOCKS * R, rows = least(R, L - top);
    f32 *peak = peaks + (own * H + h) * L + top, *total = totals + (own * H + h) * L + top;
    copy_rows<D>(queries, rows, [&](i64 r, i64 v) { return query(b, h, top + r, v); });
    zero(sums, R * WIDE), zero(partial, rows * W), zero(scores, STRIP * PITCH * (L % 2));
    i64 shown = 0;
    for (i64 r = 0; r < rows; ++r) peak[r] = HIDDEN, shown = -least(-shown, -reach(b, h, top + r));
    for (i64 left = part * C, count; left < shown && (count = A::seen(top + rows - 1, left)) > 0; left += PARTS * C) {
      auto key_at = [&](i64 r, i64 v) { return key(b, h, left + r, v); };
      auto value_at = [&](i64 r, i64 v) { return value(b, h, left + r, v); };
      bool copied = false;
      for (i64 m = 0; m < rows; m += STRIP) {
        const i64 some = least(STRIP, rows - m);
        const auto span = A::start(scores, top + m, some, left, [&](i64 r, i64 v) { return mask(b, h, r, v); });
        const auto [first, last] = span;
        if (first == last) continue;
        if constexpr (IN_PLACE) {
          for (i64 r = 0; r < some; ++r)
            A::score_in_place(scores + r * PITCH, queries + (m + r) * WIDE, span, count, key_at);
        } else {
          if (!copied) copy_turned<D>(keys, count, key_at), copy_rows<D>(values, count, value_at), copied = true;
          A::Scores::multiply(queries + m * WIDE, keys + first * WIDE, scores + first, some, (last - first) / PANEL, D,
                              MASKED);
        }
        f32 high[STRIP];
        for (i64 r = 0; r < some; ++r) {
          A::hide(scores + r * PITCH, A::seen(top + m + r, left), span);
          high[r] = A::highest(scores + r * PITCH, span, peak[m + r]);
        }
        for (i64 r = m; r < m + some; ++r) {
          f32* row = scores + (r - m) * PITCH;
          A::weigh(row, span, peak[r], high[r - m], partial + r * W, sums + r * WIDE,
                   [&](i64 v) { return keep(b, h, top + r, u64(left) / W + v); });
          peak[r] = high[r - m];
          if constexpr (IN_PLACE) A::sum_in_place(sums + r * WIDE, row, first, least(last, count), value_at);
        }
        if constexpr (!IN_PLACE)
          A::ByRows::multiply(scores + first, values + first * WIDE, sums + m * WIDE, some, V / A::N,
                              least(last, count) - first, true);
      }
    }
    for (i64 r = 0; r < rows; ++r) {
      total[r] = lane_sum(load(partial + r * W));
      if (total[r] == 0) peak[r] = PARTS > 1 ? HIDDEN : 0, total[r] = 1;  // A query that sees no key gives zeros.
      const f32 inverse = 1 / total[r];
      for (i64 v = 0; v < V; ++v)
        A::put(result + ((own * L + top + r) * H + h) * D, v, load(sums + r * WIDE + v * W) * inverse);
    }
  }
}

// A task has every PARTS-th block of the keys of one head, and a part of its own of the queries' gradient.
// A weight is exp(score - peak - log_total), and `level` is the sum along a row of the result times its gradient.
template <i64 H, i64 L, i64 S, i64 D, i64 R, i64 C, bool CAUSAL, bool MASKED, i64 PARTS, class Query, class Key,
          class Value, class Mask, class Keep, class Grad, class Peak, class Log, class Level>
INLINE void attend_backward(i64 begin, i64 end, Query query, Key key, Value value, Mask mask, Keep keep, Grad grad,
                            Peak peak, Log log_total, Level level, f32* to_queries, f32* to_keys, f32* to_values) {
  typedef Attention<H, L, S, D, R, C, CAUSAL, MASKED> A;
  constexpr i64 V = A::V, WIDE = A::WIDE, PITCH = A::PITCH, PANELS = V / A::N;
  alignas(64) f32 keys[(C + 1) * WIDE], turned_keys[C * WIDE], turned_values[C * WIDE];
  alignas(64) f32 key_sums[C * WIDE], value_sums[C * WIDE], queries[R * WIDE], grads[R * WIDE], sums[R * WIDE];
  alignas(64) f32 weights[R * PITCH], slopes[R * PITCH];
  for (i64 task = begin; task < end; ++task) {
    const i64 b = task / PARTS / H, h = task / PARTS % H, part = task % PARTS;
    auto to_query = [&](i64 row) { return to_queries + (((b * PARTS + part) * L + row) * H + h) * D; };
    for (i64 row = 0; row < L; ++row) zero(to_query(row), D);
    for (i64 left = part * C; left < S; left += PARTS * C) {
      const i64 count = least(C, S - left);
      copy_rows<D>(keys, count, [&](i64 r, i64 v) { return key(b, h, left + r, v); });
      copy_turned<D>(turned_keys, count, [&](i64 r, i64 v) { return load(keys + r * WIDE + v * W); });
      copy_turned<D>(turned_values, count, [&](i64 r, i64 v) { return value(b, h, left + r, v); });
      zero(key_sums, C * WIDE), zero(value_sums, C * WIDE);
      for (i64 top = CAUSAL ? left : 0; top < L; top += R) {
        const i64 rows = least(R, L - top);
        const auto span = A::start(weights, top, rows, left, [&](i64 r, i64 v) { return mask(b, h, r, v); });
        const auto [first, last] = span;
        if (first == last) continue;
        const i64 panels = (last - first) / PANEL, used = least(last, count) - first;
        copy_rows<D>(queries, rows, [&](i64 r, i64 v) { return query(b, h, top + r, v); });
        copy_rows<D>(grads, rows, [&](i64 r, i64 v) { return grad(b, h, top + r, v); });
        A::Scores::multiply(queries, turned_keys + first * WIDE, weights + first, rows, panels, D, MASKED);
        A::Scores::multiply(grads, turned_values + first * WIDE, slopes + first, rows, panels, D, false);
        for (i64 r = 0; r < rows; ++r) {
          f32 *weight = weights + r * PITCH, *slope = slopes + r * PITCH;
          const f32 high = peak(b, h, top + r), log = log_total(b, h, top + r), mean = level(b, h, top + r);
          A::hide(weight, A::seen(top + r, left), span);
          for (i64 k = first; k < last; k += ABREAST * W) {
            vf32 share[ABREAST];
            EACH_ABREAST(j) share[j] = load(weight + k + j * W) - high - log;
            decay(share);
            EACH_ABREAST(j) {
              const vf32 kept = keep(b, h, top + r, u64(left + k) / W + j);
              store(weight + k + j * W, share[j] * kept);
              store(slope + k + j * W, share[j] * (load(slope + k + j * W) * kept - mean));
            }
          }
        }
        A::ByColumns::multiply(weights + first, grads, value_sums + first * WIDE, used, PANELS, rows, true);
        A::ByColumns::multiply(slopes + first, queries, key_sums + first * WIDE, used, PANELS, rows, true);
        A::ByRows::multiply(slopes + first, keys + first * WIDE, sums, rows, PANELS, used, false);
        for (i64 r = 0; r < rows; ++r)
          for (i64 v = 0; v < V; ++v) {
            f32* to = to_query(top + r);
            A::put(to, v, load(to + v * W, D % W ? least(W, D - v * W) : W) + load(sums + r * WIDE + v * W));
          }
      }
      for (i64 r = 0; r < count; ++r)
        for (i64 v = 0; v < V; ++v) {
          const i64 at = ((b * S + left + r) * H + h) * D;
          A::put(to_keys + at, v, load(key_sums + r * WIDE + v * W));
          A::put(to_values + at, v, load(value_sums + r * WIDE + v * W));
        }
    }
  }
}
