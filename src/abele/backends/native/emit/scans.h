// Running totals along an axis. Float32 is summed and multiplied in float64, as in torch.

enum Scan { SUM, PRODUCT, LOG_SUM };

template <class T> struct Running { typedef T type; };
template <> struct Running<f32> { typedef f64 type; };

template <int OP, class T> INLINE T advance(T total, T x) {
  if constexpr (OP == SUM) return total + x;
  else if constexpr (OP == PRODUCT) return total * x;
  else {
    const T low = op_min(total, x), high = op_max(total, x);
    return low == high && op_abs(low) == T(__builtin_inf()) ? low : op_log1p(op_exp(low - high)) + high;
  }
}

// Along the last of two axes. A task is a row.
template <int OP, i64 LENGTH, class Read, class T> INLINE void scan_rows(i64 begin, i64 end, Read read, T* result) {
  typedef typename Running<T>::type Total;
  for (i64 row = begin; row < end; ++row) {
    Total total = OP == PRODUCT;
    if constexpr (OP == LOG_SUM) total = -__builtin_inf();
    for (i64 first = 0; first < LENGTH; first += W) {
      T x[W];
      store(x, read(row, first / W));
      // A vector's own sum need not wait for the total.
      Total before = total, own = 0;
      for (i64 l = 0; l < least(W, LENGTH - first); ++l)
        result[row * LENGTH + first + l] = total = OP == SUM ? before + (own += x[l]) : advance<OP>(total, Total(x[l]));
    }
  }
}

// Along the second of three axes. A task is GROUP columns, a multiple of W.
template <int OP, i64 LENGTH, i64 COLUMNS, i64 GROUP, class Read, class T>
INLINE void scan_columns(i64 begin, i64 end, Read read, T* result) {
  typedef typename Running<T>::type Total;
  constexpr i64 VECTORS = GROUP / W, TASKS = (COLUMNS + GROUP - 1) / GROUP;
  for (i64 task = begin; task < end; ++task) {
    const i64 slab = task / TASKS, first = task % TASKS * GROUP;
    Of<Total> totals[VECTORS];
    for (auto& total : totals) total = splat(Total(OP == PRODUCT));
    for (i64 row = 0; row < LENGTH; ++row)
      for (i64 v = 0, column = first; v < VECTORS && column < COLUMNS; ++v, column += W) {
        totals[v] = advance<OP>(totals[v], convert(read(slab, row, column / W), Of<Total>));
        store(result + (slab * LENGTH + row) * COLUMNS + column, convert(totals[v], Of<T>), least(W, COLUMNS - column));
      }
  }
}

// The largest or least element so far, and its last position. NaN wins.
template <bool LARGEST, i64 LENGTH, class Read, class T>
INLINE void scan_extremes(i64 begin, i64 end, Read read, T* values, i32* positions) {
  for (i64 row = begin; row < end; ++row) {
    T best = read(row, 0)[0];
    i32 where = 0;
    for (i64 first = 0; first < LENGTH; first += W) {
      T x[W];
      store(x, read(row, first / W));
      for (i64 l = 0; l < least(W, LENGTH - first); ++l) {
        if (x[l] != x[l] || (LARGEST ? x[l] >= best : x[l] <= best)) best = x[l], where = first + l;
        values[row * LENGTH + first + l] = best, positions[row * LENGTH + first + l] = where;
      }
    }
  }
}
