// Products of small blocks that lie in a thread's own memory, for handwritten kernels.

#if W == 16 || defined(__aarch64__)
constexpr i64 TILE_VECTORS = 4;
#else
constexpr i64 TILE_VECTORS = 2;
#endif
// The columns of one register tile.
constexpr i64 PANEL = TILE_VECTORS * W;

constexpr i64 round_up(i64 n, i64 unit) { return (n + unit - 1) / unit * unit; }
constexpr i64 vectors_in(i64 n) { return (n + W - 1) / W; }
constexpr i64 tile_vectors(i64 vectors, i64 n = TILE_VECTORS) { return vectors % n ? tile_vectors(vectors, n - 1) : n; }

// Element (row, k) of the left operand is at row * A_ROW + k * A_STEP. Panel p of the right starts at p * B_PANEL.
template <i64 N, i64 A_ROW, i64 A_STEP, i64 B_STEP, i64 B_PANEL, i64 C_ROW> struct Blocks {
  // With each step it fetches PACE more numbers from `ahead`.
  template <int M, i64 PACE = 0> INLINE void tile(const f32* a, const f32* b, f32* c, i64 depth, bool add, const f32* ahead = 0) {
    vf32 sums[M][N];
#define EACH_CELL _Pragma("GCC unroll 12") for (int m = 0; m < M; ++m) _Pragma("GCC unroll 4") for (int n = 0; n < N; ++n)
    EACH_CELL sums[m][n] = vf32{};
#pragma GCC unroll 2
    for (i64 k = 0; k < depth; ++k, a += A_STEP, b += B_STEP) {
#pragma GCC unroll 4
      for (i64 line = 0; line < PACE; line += 16) __builtin_prefetch(ahead + k * PACE + line, 0, 2);
      EACH_CELL sums[m][n] = fused(splat(a[m * A_ROW]), load(b + n * W), sums[m][n]);
    }
    if (add) EACH_CELL sums[m][n] += load(c + m * C_ROW + n * W);
    EACH_CELL store(c + m * C_ROW + n * W, sums[m][n]);
  }

  // c = a * b, or c += a * b. An odd number of rows is rounded up.
  static __attribute__((noinline)) void multiply(const f32* a, const f32* b, f32* c, i64 rows, i64 panels, i64 depth,
                                                 bool add) {
    for (i64 p = 0; p < panels; ++p, b += B_PANEL, c += N * W)
      for (i64 m = 0, left = round_up(rows, 2); left;) {
        const i64 count = left == 8 ? 4 : least(left, 6);
        if (count == 6) tile<6>(a + m * A_ROW, b, c + m * C_ROW, depth, add);
        else if (count == 4) tile<4>(a + m * A_ROW, b, c + m * C_ROW, depth, add);
        else tile<2>(a + m * A_ROW, b, c + m * C_ROW, depth, add);
        m += count, left -= count;
      }
  }
};

// Vector v of a row of SIZE elements, with zeros past its end.
template <i64 SIZE> INLINE vf32 trimmed(vf32 x, i64 v) {
  return SIZE % W == 0 ? x : op_where(IOTA < i32(SIZE - v * W), x, vf32{});
}

// Copies rows of SIZE elements, each to whole vectors. A row of zeros makes their number even.
template <i64 SIZE, class Read> INLINE void copy_rows(f32* to, i64 rows, Read read) {
  constexpr i64 V = vectors_in(SIZE);
  for (i64 r = 0; r < rows; ++r)
    for (i64 v = 0; v < V; ++v) store(to + (r * V + v) * W, trimmed<SIZE>(read(r, v), v));
  if (rows % 2) __builtin_memset(to + rows * V * W, 0, V * W * sizeof(f32));
}

// Lays rows of SIZE elements out as the columns of panels: to[row / PANEL][element][row % PANEL].
template <i64 SIZE, class Read> INLINE void copy_turned(f32* to, i64 rows, Read read) {
  constexpr i64 V = vectors_in(SIZE);
  for (i64 top = 0; top < round_up(rows, PANEL); top += W)
    for (i64 v = 0; v < V; ++v) {
      vf32 square[W];
      if (top + W <= rows) {
#pragma GCC unroll 16
        EACH_LANE(r) square[r] = read(top + r, v);
      } else {
        vf32 part[W];
        EACH_LANE(r) part[r] = top + r < rows ? read(top + r, v) : vf32{};
#pragma GCC unroll 16
        EACH_LANE(r) square[r] = part[r];
      }
      transpose<W / 2>(square);
      f32* corner = to + top / PANEL * V * W * PANEL + v * W * PANEL + top % PANEL;
#pragma GCC unroll 16
      EACH_LANE(r) store(corner + r * PANEL, square[r]);
    }
}

INLINE void zero(f32* to, i64 count) { __builtin_memset(to, 0, count * sizeof(f32)); }
INLINE f32 lane_sum(vf32 x) { return across(x, [](vf32 a, vf32 b) { return a + b; }); }
