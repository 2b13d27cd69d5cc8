// Depthwise convolutions. A task goes down a part of one image for a panel of channels, and holds only the lines that
// its window covers. Padding is written there alone.

// OUT windows move along IN points that have BEFORE zeros before them. A task has PART of the windows.
template <i64 I, i64 O, i64 T, i64 S, i64 D, i64 B, i64 P> struct Axis {
  static constexpr i64 IN = I, OUT = O, TAPS = T, STRIDE = S, DILATION = D, BEFORE = B, PART = P;
  static constexpr i64 PARTS = (OUT + PART - 1) / PART, REACH = (TAPS - 1) * DILATION + 1, LINE = (PART - 1) * STRIDE + REACH;
};

#define EACH_OF_PANEL(g) _Pragma("GCC unroll 4") for (i64 g = 0; g < G; ++g)
constexpr i64 even_run(i64 size, i64 most) { return (size - 1) / ((size + most - 1) / most) + 1; }

template <class Y, class X, i64 C, i64 COLUMNS> struct Depthwise {
  // Runs of points may pass either end of a line.
  static constexpr i64 G = COLUMNS / W, PANELS = (C + COLUMNS - 1) / COLUMNS, MOST_RUN = 10;
  static constexpr i64 ROOM = X::LINE + MOST_RUN * X::STRIDE;
  typedef vf32 Point[G];
  // The task has `vectors` of the channels from `v` on, and `width` windows from `left` on.
  i64 task, image, v, vectors, left, width;
  // Its lines start at the image's column `start`, and lie within the image from `first` to `last`.
  i64 start, first, last;
  Point* lines;

  // `fill` writes what a line has of a row of the image. `work` is then given each row of the result.
  template <class Fill, class Work> INLINE void each(i64 begin, i64 end, Fill fill, Work work) {
    Point lines[Y::REACH * (MOST_RUN + ROOM)];
    Depthwise d;
    d.lines = lines;
    for (d.task = begin; d.task < end; ++d.task) {
      const u64 place = u64(d.task) / PANELS;
      const i64 top = place / X::PARTS % Y::PARTS * Y::PART;
      d.image = place / X::PARTS / Y::PARTS, d.v = u64(d.task) % PANELS * G, d.vectors = least(G, vectors_in(C) - d.v);
      d.left = place % X::PARTS * X::PART, d.width = least(X::PART, X::OUT - d.left), d.start = d.left * X::STRIDE - X::BEFORE;
      d.first = clamp(-d.start, X::LINE + 1), d.last = clamp(X::IN - d.start, X::LINE + 1);
      for (i64 y = top, next = top * Y::STRIDE, bottom = least(top + Y::PART, Y::OUT); y < bottom; ++y) {
        for (; next < y * Y::STRIDE + Y::REACH; ++next) {
          Point* line = d.line(next);
          const bool is_inside = u64(next - Y::BEFORE) < Y::IN;
          if (is_inside) fill(d, line, next - Y::BEFORE);
          for (i64 x = 0; x < d.first; ++x) EACH_OF_PANEL(g) line[x][g] = vf32{};
          for (i64 x = is_inside ? d.last : d.first; x < (round_up(X::PART, run()) - 1) * X::STRIDE + X::REACH; ++x)
            EACH_OF_PANEL(g) line[x][g] = vf32{};
        }
        work(d, y, y == top, y + 1 == bottom);
      }
    }
  }

  static constexpr i64 run() { return even_run(X::PART, MOST_RUN); }

  __attribute__((always_inline)) Point* line(u64 row) const { return lines + row % Y::REACH * (MOST_RUN + ROOM) + MOST_RUN; }

  // What tap (r, q) meets of the first window of row y.
  __attribute__((always_inline)) const vf32* under(i64 y, i64 r, i64 q, i64 g) const {
    return line(y * Y::STRIDE + r * Y::DILATION)[q * X::DILATION] + g;
  }

  template <class Input> INLINE auto copying(Input input) {
    return [=](const Depthwise& d, Point* line, i64 row) __attribute__((always_inline)) {
      for (i64 x = d.first; x < d.last; ++x)
        EACH_OF_PANEL(g) if (C % COLUMNS == 0 || g < d.vectors) line[x][g] = input(d.image, row, d.start + x, d.v + g);
    };
  }

  template <class Fill, class Filter, class Put, class Fetch>
  INLINE void convolve(i64 begin, i64 end, Fill fill, Filter filter, Put put, Fetch fetch) {
    constexpr i64 RUN = run();
    each(begin, end, fill, [&](const Depthwise& d, i64 y, bool, bool is_last) __attribute__((always_inline)) {
      vf32 results[round_up(X::PART, RUN)];
      for (i64 g = 0; g < d.vectors; ++g) {
        for (i64 x = 0; x < d.width; x += RUN) {
          vf32 sums[RUN] = {};
          for (i64 r = 0; r < Y::TAPS; ++r) {
            const vf32* line = d.under(y, r, 0, g) + x * X::STRIDE * G;
            for (i64 q = 0; q < X::TAPS; ++q, line += X::DILATION * G) {
              const vf32 tap = filter(r, q, d.v + g);
#pragma GCC unroll 10
              for (i64 t = 0; t < RUN; ++t) sums[t] = fused(line[t * X::STRIDE * G], tap, sums[t]);
            }
          }
#pragma GCC unroll 10
          for (i64 t = 0; t < RUN; ++t) results[x + t] = sums[t];
        }
        for (i64 x = 0; x < d.width; ++x)
          fetch(d.image, y + !is_last, d.left + x, d.v + g), put(d.image, y, d.left + x, d.v + g, results[x]);
      }
    });
  }
};

template <class Y, class X, i64 C, i64 COLUMNS, class Input, class... Rest>
INLINE void depthwise(i64 begin, i64 end, Input input, Rest... rest) {
  typedef Depthwise<Y, X, C, COLUMNS> D;
  D::convolve(begin, end, D::copying(input), rest...);
}

// Inlined among other loops, it would keep some of its sums in memory.
template <int M, i64 COLUMNS, i64 POINT, i64 STEP, i64 PACE>
static __attribute__((noinline, noclone)) void line_tile(const f32* a, const f32* b, f32* c, i64 depth, const f32* ahead) {
  Blocks<COLUMNS / W, POINT, STEP, COLUMNS, 0, COLUMNS>::template tile<M, PACE>(a, b, c, depth, false, ahead);
}

// The image is `finish` of a product, which is made a line at a time, in tiles of up to HIGH points.
// Its left operand has the strides IMAGE, ROW, POINT and STEP.
template <i64 DEPTH, i64 HIGH, i64 IMAGE, i64 ROW, i64 POINT, i64 STEP, class Y, class X, i64 C, i64 COLUMNS, class Finish,
          class Filter, class... Rest>
INLINE void depthwise_of_product(i64 begin, i64 end, Finish finish, Filter filter, const f32* left, const f32* panels, Rest... rest) {
  typedef Depthwise<Y, X, C, COLUMNS> D;
  constexpr i64 WIDTH = X::IN < X::LINE ? X::IN : X::LINE, M = even_run(WIDTH, HIGH);
  constexpr i64 TILES = (WIDTH + M - 1) / M * (Y::IN < Y::LINE ? Y::IN : Y::LINE), PACE = (COLUMNS + TILES - 1) / TILES;
  const f32* ahead = 0;
  i64 task = -1;
  auto fill = [&](const D& d, typename D::Point* line, i64 row) __attribute__((always_inline)) {
    const f32 *points = left + d.image * IMAGE + row * ROW, *panel = panels + d.v * W * DEPTH;
    if (task != d.task) task = d.task, ahead = panel + COLUMNS * DEPTH;  // Its tiles fetch the next panel between them.
    for (i64 x = d.first; x < d.last; x += M, ahead += PACE * DEPTH) {
      const i64 column = least(d.start + x, X::IN - M);
      line_tile<M, COLUMNS, POINT, STEP, PACE>(points + column * POINT, panel, (f32*)line[column - d.start], DEPTH, ahead);
    }
    for (i64 g = 0; g < d.vectors; ++g)
      for (i64 x = d.first; x < d.last; ++x) line[x][g] = finish(d.image, row, d.start + x, d.v + g, line[x][g]);
  };
  D::convolve(begin, end, fill, filter, rest...);
}

// Each part of each image gives a part of the filters' gradient.
template <class Y, class X, i64 C, i64 COLUMNS, class Input, class Grad>
INLINE void depthwise_filters(i64 begin, i64 end, Input input, Grad grad, f32* result) {
  typedef Depthwise<Y, X, C, COLUMNS> D;
  constexpr i64 TAPS = Y::TAPS * X::TAPS, RUN = even_run(TAPS, 10);
  vf32 totals[D::G][round_up(TAPS, RUN)];
  D::each(begin, end, D::copying(input), [&](const D& d, i64 y, bool is_first, bool is_last) __attribute__((always_inline)) {
    for (i64 g = 0; g < d.vectors; ++g) {
      for (i64 first = 0; first < TAPS; first += RUN) {
        const vf32* lines[RUN];
        vf32 sums[RUN];
#define EACH_TAP _Pragma("GCC unroll 10") for (i64 t = 0; t < RUN; ++t)
        EACH_TAP {
          const u64 tap = least(first + t, TAPS - 1);
          lines[t] = d.under(y, tap / X::TAPS, tap % X::TAPS, g), sums[t] = is_first ? vf32{} : totals[g][first + t];
        }
        for (i64 x = 0; x < d.width; ++x) {
          const vf32 slope = grad(d.image, y, d.left + x, d.v + g);
          EACH_TAP sums[t] = fused(lines[t][x * X::STRIDE * D::G], slope, sums[t]);
        }
        EACH_TAP totals[g][first + t] = sums[t];
      }
      for (i64 t = 0, c = (d.v + g) * W; t < TAPS && is_last; ++t)
        store(result + (d.task / D::PANELS * TAPS + t) * C + c, totals[g][t], C % W ? least(W, C - c) : W);
    }
  });
}
