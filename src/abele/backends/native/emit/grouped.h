// The products of a mixture of experts. A task has C columns of one group, and takes the depth K steps at a time.

template <i64 COLUMNS, i64 C, i64 K> struct Grouped {
  static constexpr i64 BLOCKS = (COLUMNS + C - 1) / C, R = 48;

  template <class Read> INLINE void copy_panels(f32* to, i64 steps, i64 columns, Read read) {
    for (i64 k = 0; k < steps; ++k)
      for (i64 v = 0; v < round_up(columns, PANEL) / W; ++v)
        store(to + v / TILE_VECTORS * K * PANEL + k * PANEL + v % TILE_VECTORS * W, v * W < columns ? read(k, v) : vf32{});
  }

  INLINE void put(f32* to, const f32* sums, i64 rows, i64 columns, bool add) {
    for (i64 r = 0; r < rows; ++r, to += COLUMNS, sums += C)
      for (i64 c = 0; c < columns; c += W) {
        const i64 n = COLUMNS % W ? least(W, columns - c) : W;
        store(to + c, add ? load(to + c, n) + load(sums + c) : load(sums + c), n);
      }
  }
};

// Each group's rows of `left`, by its matrix of `right`, which lies as [columns, depth] if TURNED.
// One more group has the rows that are left over, which are zero.
template <i64 GROUPS, i64 ROWS, i64 DEPTH, i64 COLUMNS, i64 C, i64 K, bool TURNED, class Left, class Right, class End>
INLINE void multiply_rows(i64 begin, i64 end, Left left, Right right, End end_of, f32* result) {
  typedef Grouped<COLUMNS, C, K> G;
  alignas(64) f32 panels[K * C], rows[G::R * K], sums[G::R * C];
  for (i64 task = begin; task < end; ++task) {
    const i64 group = task / G::BLOCKS, column = task % G::BLOCKS * C, columns = least(C, COLUMNS - column);
    const i64 first = group ? clamp(end_of(group - 1), ROWS + 1) : 0;
    const i64 last = group < GROUPS ? clamp(end_of(group), ROWS + 1) : first;
    for (i64 r = first; group == GROUPS && r < ROWS; ++r) zero(result + r * COLUMNS + column, columns);
    for (i64 k = 0; k < DEPTH && first < last; k += K) {
      const i64 steps = least(K, DEPTH - k);
      auto vector = [&](i64 v) { return DEPTH % K ? least(k / W + v, vectors_in(DEPTH) - 1) : k / W + v; };
      if constexpr (TURNED) copy_turned<K>(panels, columns, [&](i64 c, i64 v) { return right(group, column + c, vector(v)); });
      else G::copy_panels(panels, steps, columns, [&](i64 s, i64 v) { return right(group, k + s, column / W + v); });
      for (i64 top = first; top < last; top += G::R) {
        const i64 some = least(G::R, last - top);
        copy_rows<K>(rows, some, [&](i64 r, i64 v) { return left(top + r, vector(v)); });
        Blocks<TILE_VECTORS, K, 1, PANEL, K * PANEL, C>::multiply(rows, panels, sums, some, round_up(columns, PANEL) / PANEL,
                                                                  steps, false);
        G::put(result + top * COLUMNS + column, sums, some, columns, k > 0);
      }
    }
  }
}

// For each group, a sum over its part of the depth. `left` lies as [depth, rows].
template <i64 GROUPS, i64 ROWS, i64 DEPTH, i64 COLUMNS, i64 C, i64 K, class Left, class Right, class End>
INLINE void multiply_depth(i64 begin, i64 end, Left left, Right right, End end_of, f32* result) {
  typedef Grouped<COLUMNS, C, K> G;
  alignas(64) f32 panels[K * C], rows[(K + 1) * G::R], sums[G::R * C];
  for (i64 task = begin; task < end; ++task) {
    const i64 group = task / G::BLOCKS, column = task % G::BLOCKS * C, columns = least(C, COLUMNS - column);
    const i64 first = group ? clamp(end_of(group - 1), DEPTH + 1) : 0, last = clamp(end_of(group), DEPTH + 1);
    f32* own = result + group * ROWS * COLUMNS + column;
    for (i64 r = 0; first >= last && r < ROWS; ++r) zero(own + r * COLUMNS, columns);
    for (i64 k = first; k < last; k += K) {
      const i64 steps = least(K, last - k);
      G::copy_panels(panels, steps, columns, [&](i64 s, i64 v) { return right(k + s, column / W + v); });
      for (i64 top = 0; top < ROWS; top += G::R) {
        const i64 some = least(G::R, ROWS - top);
        copy_rows<G::R>(rows, steps, [&](i64 s, i64 v) { return left(k + s, least(top / W + v, vectors_in(ROWS) - 1)); });
        Blocks<TILE_VECTORS, 1, G::R, PANEL, K * PANEL, C>::multiply(rows, panels, sums, some,
                                                                     round_up(columns, PANEL) / PANEL, steps, false);
        G::put(own + top * COLUMNS, sums, some, columns, k > first);
      }
    }
  }
}
