// 3x3 convolutions by Winograd's F(4x4, 3x3). A task takes some tiles through both transforms, within its own cache.

// The polynomials are evaluated at 0, infinity, and plus and minus these. They round less than 1 and 2 do.
constexpr f32 NEAR = 0.625f, FAR = 1.5f, NEAR2 = NEAR * NEAR, FAR2 = FAR * FAR;
// A result below this share of its tile's largest product may be mostly rounding, and is summed directly.
constexpr f32 DOUBTFUL = 0x1p-17f;
#define EACH_OF(i, n) _Pragma("GCC unroll 12") for (int i = 0; i < (n); ++i)

INLINE vf32 plus_times(vf32 x, f32 factor, vf32 y) { return fused(splat(factor), y, x); }

INLINE void spread_input(const vf32* d, vf32* to, i64 step) {
  const vf32 even = plus_times(d[4], -FAR2, d[2]), odd = plus_times(d[3], -FAR2, d[1]);
  const vf32 far_even = plus_times(d[4], -NEAR2, d[2]), far_odd = plus_times(d[3], -NEAR2, d[1]);
  to[0] = plus_times(plus_times(d[4], -NEAR2 - FAR2, d[2]), NEAR2 * FAR2, d[0]);
  to[step] = plus_times(even, NEAR, odd), to[2 * step] = plus_times(even, -NEAR, odd);
  to[3 * step] = plus_times(far_even, FAR, far_odd), to[4 * step] = plus_times(far_even, -FAR, far_odd);
  to[5 * step] = plus_times(plus_times(d[5], -NEAR2 - FAR2, d[3]), NEAR2 * FAR2, d[1]);
}

INLINE void spread_filter(const vf32* g, vf32* to, i64 step) {
  constexpr f32 NEAR_PART = 1 / (2 * NEAR2 * (NEAR2 - FAR2)), FAR_PART = 1 / (2 * FAR2 * (FAR2 - NEAR2));
  const vf32 even = plus_times(g[0], NEAR2, g[2]), far_even = plus_times(g[0], FAR2, g[2]);
  to[0] = g[0] * (1 / (NEAR2 * FAR2)), to[5 * step] = g[2];
  to[step] = plus_times(even, NEAR, g[1]) * NEAR_PART, to[2 * step] = plus_times(even, -NEAR, g[1]) * NEAR_PART;
  to[3 * step] = plus_times(far_even, FAR, g[1]) * FAR_PART, to[4 * step] = plus_times(far_even, -FAR, g[1]) * FAR_PART;
}

INLINE void gather_output(const vf32* m, vf32* to, i64 step) {
  const vf32 even = m[1] + m[2], odd = m[1] - m[2], far_even = m[3] + m[4], far_odd = m[3] - m[4];
  to[0] = m[0] + even + far_even;
  to[step] = plus_times(odd * NEAR, FAR, far_odd);
  to[2 * step] = plus_times(even * NEAR2, FAR2, far_even);
  to[3 * step] = plus_times(plus_times(m[5], NEAR * NEAR2, odd), FAR * FAR2, far_odd);
}

// Of one vector of a tile, whose products lie `step` vectors apart. Gives the size below which a result is in doubt.
static __attribute__((noinline, unused)) vf32 tile_results(const vf32* products, i64 step, vf32* results, i64 pitch) {
  vf32 half[4][6], line[6];
  vi32 largest = {};  // As integers, a NaN is above all numbers.
  for (int c = 0; c < 6; ++c) {
    EACH_OF(r, 6) line[r] = products[(r * 6 + c) * step];
    EACH_OF(r, 6) largest = larger(vi32(op_abs(line[r])), largest);
    gather_output(line, &half[0][c], 6);
  }
  for (int r = 0; r < 4; ++r) gather_output(half[r], results + r * 4 * pitch, pitch);
  const vf32 reach = vf32(largest) * 128;  // No result overflows unless this does, and then all are in doubt.
  return vf32(largest) * DOUBTFUL + (reach - reach);
}

// The filters lie as [C, 3, 3, K]. They become [panel, 36, C, COLUMNS], and a task has one channel of one panel.
template <i64 C, i64 K, i64 COLUMNS, bool FLIPPED> INLINE void winograd_filters(i64 begin, i64 end, const f32* filters, f32* result) {
  constexpr i64 STEP = C * COLUMNS / W;
  for (i64 task = begin; task < end; ++task)
    for (i64 n = 0; n < COLUMNS / W; ++n) {
      const i64 c = task % C, first = task / C * COLUMNS + n * W, used = K % COLUMNS ? clamp(K - first, W + 1) : W;
      vf32 half[6][3], line[3];
      for (int q = 0; q < 3; ++q) {
        EACH_OF(r, 3) line[r] = load(filters + (c * 9 + (FLIPPED ? 8 - r * 3 - q : r * 3 + q)) * K + first, used);
        spread_filter(line, &half[0][q], 3);
      }
      for (int r = 0; r < 6; ++r) spread_filter(half[r], (vf32*)result + (task / C * 36 + r * 6) * STEP + c * COLUMNS / W + n, STEP);
    }
}

// Images of HEIGHT x WIDTH x C, with TOP and LEFT zeros before them. A task has T tiles, and a panel has COLUMNS of K outputs.
template <i64 HEIGHT, i64 WIDTH, i64 C, i64 K, i64 TOP, i64 LEFT, i64 T, i64 COLUMNS, bool FLIPPED> struct Winograd {
  static constexpr i64 V = vectors_in(C), N = COLUMNS / W, M = TILE_VECTORS == 4 && N <= 2 && T % 12 == 0 ? 12 : 6;
  // One more line keeps the 36 parts of a tile from the same sets of the cache.
  static constexpr i64 INPUTS = T * V + 16 / W, PRODUCTS = T * N + 16 / W;

  static __attribute__((noinline)) void spread(const f32* image, i64 y, i64 x, vf32* to) {
    static constexpr f32 NOTHING[V * W] = {};
    const f32* points[6][6];
    for (i64 q = 0; q < 6; ++q)
      for (i64 r = 0; r < 6; ++r) {
        const u64 row = y + r - TOP, column = x + q - LEFT;
        points[q][r] = row < HEIGHT && column < WIDTH ? image + (row * WIDTH + column) * C : NOTHING;
      }
    for (i64 v = 0; v < V; ++v) {
      vf32 half[6][6], line[6];
      for (int q = 0; q < 6; ++q) {
        EACH_OF(r, 6) line[r] = load(points[q][r] + v * W, C % W ? least(W, C - v * W) : W);
        spread_input(line, &half[0][q], 6);
      }
      for (int r = 0; r < 6; ++r) spread_input(half[r], to + r * 6 * INPUTS + v, INPUTS);
    }
  }

  static constexpr i64 PACE = (COLUMNS + T / M - 1) / (T / M);
  static __attribute__((noinline, noclone)) void tile(const f32* a, const f32* b, f32* c, i64 depth, const f32* ahead) {
    Blocks<N, V * W, 1, COLUMNS, 0, COLUMNS>::template tile<M, PACE>(a, b, c, depth, false, ahead);
  }

  // The tiles that pass one block of filters fetch the next between them. `meanwhile` is given each of 6 rows of each tile.
  template <class Work> INLINE void multiply(const vf32* inputs, const f32* filters, vf32* products, i64 rows, Work meanwhile) {
    for (i64 p = 0, done = 0; p < 36; ++p, filters += C * COLUMNS)
      for (i64 top = 0; top < rows; top += M) {
        for (const i64 end = least(done + M / 6, 6 * rows); done < end; ++done) meanwhile(u64(done) / 6, u64(done) % 6);
        tile((const f32*)(inputs + p * INPUTS + top * V), filters, (f32*)(products + p * PRODUCTS + top * N), C,
             filters + C * COLUMNS + top / M * C * PACE);
      }
  }

  // Only its own window reaches the result. So a NaN spreads no further than in PyTorch, and zeros give a zero.
  static __attribute__((noinline)) vf32 directly(const f32* image, const f32* filters, i64 y, i64 x, i64 first) {
    vf32 sums[3] = {};
    for (i64 tap = 0; tap < 9; ++tap) {
      const u64 row = y + tap / 3 - TOP, column = x + tap % 3 - LEFT;
      const f32* own = filters + (FLIPPED ? 8 - tap : tap) * K + first;
      for (i64 c = 0; c < C; ++c) {
        const f32 number = row < HEIGHT && column < WIDTH ? image[(row * WIDTH + column) * C + c] : 0;
        const vf32 sum = fused(splat(number), load(own + c * 9 * K, K % W ? least(W, K - first) : W), sums[0]);
        sums[0] = sums[1], sums[1] = sums[2], sums[2] = sum;
      }
    }
    return sums[0] + sums[1] + sums[2];
  }
};

// The results of each of the IMAGES are DOWN x ACROSS. The panels are cut into GROUPS, for more tasks.
template <i64 IMAGES, i64 DOWN, i64 ACROSS, i64 GROUPS, i64 HEIGHT, i64 WIDTH, i64 C, i64 K, i64 TOP, i64 LEFT, i64 T,
          i64 COLUMNS, bool FLIPPED, class Put, class Fetch>
INLINE void winograd(i64 begin, i64 end, const f32* images, const f32* filters, const f32* spread_filters, Put put, Fetch fetch) {
  typedef Winograd<HEIGHT, WIDTH, C, K, TOP, LEFT, T, COLUMNS, FLIPPED> A;
  constexpr u64 WIDE = (ACROSS + 3) / 4, HIGH = (DOWN + 3) / 4, TILES = IMAGES * HIGH * WIDE, PANELS = (K + COLUMNS - 1) / COLUMNS;
  alignas(64) vf32 inputs[36 * A::INPUTS], products[36 * A::PRODUCTS], results[16][A::N], doubt[A::N];
  for (i64 task = begin; task < end; ++task) {
    const i64 first = task / GROUPS * T, count = least(T, TILES - first), group = task % GROUPS;
    for (i64 t = 0; t < round_up(count, A::M) && (task == begin || !group); ++t) {
      const u64 tile = first + least(t, count - 1);
      A::spread(images + tile / WIDE / HIGH * HEIGHT * WIDTH * C, tile / WIDE % HIGH * 4, tile % WIDE * 4, inputs + t * A::V);
    }
    for (i64 panel = group * PANELS / GROUPS; panel < (group + 1) * PANELS / GROUPS; ++panel) {
      const i64 vectors = K % COLUMNS ? least(A::N, vectors_in(K) - panel * A::N) : A::N;
      // Memory would be idle during the products, so it brings the next task's points, and the places of the results.
      A::multiply(inputs, spread_filters + panel * 36 * C * COLUMNS, products, count, [&](u64 t, i64 r) __attribute__((always_inline)) {
        const u64 own = first + t, next = own + T;
        const f32* line = images + ((next / WIDE / HIGH * HEIGHT + next / WIDE % HIGH * 4 + r - TOP) * WIDTH + next % WIDE * 4 + 2 - LEFT) * C;
        for (i64 at = 0; at < 4 * C && panel == PANELS - 1; at += 16) __builtin_prefetch(line + at, 0, 2);
        for (i64 x = 0; x < 4 && r < 4; ++x)
          for (i64 n = 0; n < vectors; n += 16 / W) fetch(own / WIDE / HIGH, own / WIDE % HIGH * 4 + r, own % WIDE * 4 + x, panel * A::N + n);
      });
      for (u64 tile = first; tile < first + count; ++tile) {
        const i64 image = tile / WIDE / HIGH, top = tile / WIDE % HIGH * 4, left = tile % WIDE * 4;
        for (i64 n = 0; n < vectors; ++n) doubt[n] = tile_results(products + (tile - first) * A::N + n, A::PRODUCTS, &results[0][n], A::N);
        for (i64 y = top; y < least(top + 4, DOWN); ++y)
          for (i64 x = left; x < least(left + 4, ACROSS); ++x)
            for (i64 n = 0; n < vectors; ++n) {
              vf32 result = results[(y - top) * 4 + x - left][n];
              if (__builtin_expect(any(~(op_abs(result) >= doubt[n])), 0))
                result = A::directly(images + image * HEIGHT * WIDTH * C, filters, y, x, (panel * A::N + n) * W);
              put(image, y, x, panel * A::N + n, result);
            }
      }
    }
  }
}
