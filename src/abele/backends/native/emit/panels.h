// Copies a block of a product's operand into panels: to[column / PANEL][step][column % PANEL].
// One of the source's two strides is 1. `widen` turns a vector of its elements into floats.

template <i64 PANEL, i64 STEPS, i64 STEP, i64 COLUMN, class T, class Widen>
static __attribute__((noinline)) void copy_panels(f32* to, const T* from, i64 steps, i64 columns, Widen widen) {
  auto place = [&](i64 step, i64 column) { return to + (column / PANEL * STEPS + step) * PANEL + column % PANEL; };
  if constexpr (COLUMN == 1) {
    for (i64 k = 0; k < steps; ++k, from += STEP) {
      for (i64 c = 0; c < columns + W; c += 64 / sizeof(T)) __builtin_prefetch(from + 8 * STEP + c);
      u64 c = 0;
      for (; c + W <= columns; c += W) store(place(k, c), widen(load(from + c)));
      if (c < columns) store(place(k, c), widen(load(from + c, columns - c)));
    }
  } else {
    for (u64 c = 0; c < columns; c += W)
      for (i64 k = 0; k < steps; k += W) {
        vf32 square[W];
        const T* corner = from + c * COLUMN + k;
        f32* first = place(k, c);
        if (c + W <= columns && k + W <= steps) {
#pragma GCC unroll 16
          EACH_LANE(r) square[r] = widen(load(corner + r * COLUMN));
          transpose<W / 2>(square);
#pragma GCC unroll 16
          EACH_LANE(r) store(first + r * PANEL, square[r]);
        } else {
          vf32 part[W] = {};
          for (i64 r = 0; r < least(W, columns - c); ++r) part[r] = widen(load(corner + r * COLUMN, least(W, steps - k)));
          load_tile(part, (const f32*)part, W, W, W);
          for (i64 r = 0; r < least(W, steps - k); ++r) store(first + r * PANEL, part[r]);
        }
      }
  }
}
