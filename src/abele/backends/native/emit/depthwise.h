// Depthwise convolutions. A task copies a band of one image, for one vector of channels, to where it stays cached.

// The result has HEIGHT x WIDTH points of C channels, the window has DOWN x ACROSS taps, and a band has BAND rows.
template <i64 HEIGHT, i64 WIDTH, i64 C, i64 DOWN, i64 ACROSS, i64 STRIDE, i64 BAND> struct Depthwise {
  static constexpr i64 V = (C + W - 1) / W, BANDS = (HEIGHT + BAND - 1) / BAND, LINE = (WIDTH - 1) * STRIDE + ACROSS;
  i64 image, top, rows, v;
  vf32 band[(BAND - 1) * STRIDE + DOWN][LINE];

  // A task has 16 channels, which fill a line of the cache.
  template <class Input, class Work> INLINE void each(i64 begin, i64 end, Input input, Work work) {
    constexpr i64 GROUPS = (C + 15) / 16;
    Depthwise d;
    for (i64 task = begin; task < end; ++task) {
      d.image = task / GROUPS / BANDS, d.top = task / GROUPS % BANDS * BAND, d.rows = least(BAND, HEIGHT - d.top);
      for (d.v = task % GROUPS * (16 / W); d.v < least((task % GROUPS + 1) * (16 / W), V); ++d.v) {
        for (i64 y = 0; y < (d.rows - 1) * STRIDE + DOWN; ++y)
          for (i64 x = 0; x < LINE; ++x) d.band[y][x] = input(d.image, d.top * STRIDE + y, x, d.v);
        work(d);
      }
    }
  }

  __attribute__((always_inline)) void put(f32* to, i64 point, vf32 x) const {
    store(to + point * C + v * W, x, C % W ? least(W, C - v * W) : W);
  }
};

template <i64 HEIGHT, i64 WIDTH, i64 C, i64 DOWN, i64 ACROSS, i64 STRIDE, i64 BAND, class Input, class Filter>
INLINE void depthwise(i64 begin, i64 end, Input input, Filter filter, f32* result) {
  typedef Depthwise<HEIGHT, WIDTH, C, DOWN, ACROSS, STRIDE, BAND> D;
  constexpr i64 RUNS = (WIDTH + 9) / 10, RUN = (WIDTH + RUNS - 1) / RUNS;
  D::each(begin, end, input, [&](const D& d) __attribute__((always_inline)) {
    vf32 taps[DOWN][ACROSS];
    for (i64 r = 0; r < DOWN; ++r)
      for (i64 q = 0; q < ACROSS; ++q) taps[r][q] = filter(r, q, d.v);
    for (i64 y = 0; y < d.rows; ++y)
      for (i64 run = 0; run < RUNS; ++run) {
        const i64 x = least(run * RUN, WIDTH - RUN);  // The last run may overlap the one before.
        vf32 sums[RUN] = {};
        for (i64 r = 0; r < DOWN; ++r)
          for (i64 q = 0; q < ACROSS; ++q) {
            const vf32* line = &d.band[y * STRIDE + r][x * STRIDE + q];
#pragma GCC unroll 10
            for (i64 t = 0; t < RUN; ++t) sums[t] = fused(line[t * STRIDE], taps[r][q], sums[t]);
          }
#pragma GCC unroll 10
        for (i64 t = 0; t < RUN; ++t) d.put(result, (d.image * HEIGHT + d.top + y) * WIDTH + x + t, sums[t]);
      }
  });
}

// Each band's part of the filters' gradient.
template <i64 HEIGHT, i64 WIDTH, i64 C, i64 DOWN, i64 ACROSS, i64 STRIDE, i64 BAND, class Input, class Grad>
INLINE void depthwise_filters(i64 begin, i64 end, Input input, Grad grad, f32* result) {
  typedef Depthwise<HEIGHT, WIDTH, C, DOWN, ACROSS, STRIDE, BAND> D;
  constexpr i64 AT_ONCE = DOWN * ACROSS <= 12 ? DOWN : 1;
  D::each(begin, end, input, [&](const D& d) __attribute__((always_inline)) {
    vf32 grads[BAND][WIDTH];
    for (i64 y = 0; y < d.rows; ++y)
      for (i64 x = 0; x < WIDTH; ++x) grads[y][x] = grad(d.image, d.top + y, x, d.v);
    for (i64 r = 0; r < DOWN; r += AT_ONCE) {
      vf32 sums[AT_ONCE * ACROSS] = {};
      for (i64 y = 0; y < d.rows; ++y)
        for (i64 x = 0; x < WIDTH; ++x) {
#pragma GCC unroll 12
          for (i64 t = 0; t < AT_ONCE * ACROSS; ++t)
            sums[t] = fused(d.band[y * STRIDE + r + t / ACROSS][x * STRIDE + t % ACROSS], grads[y][x], sums[t]);
        }
#pragma GCC unroll 12
      for (i64 t = 0; t < AT_ONCE * ACROSS; ++t)
        d.put(result, ((d.image * D::BANDS + d.top / BAND) * DOWN + r) * ACROSS + t, sums[t]);
    }
  });
}
