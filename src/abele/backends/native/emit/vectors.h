// Vectors of W lanes, and moving them to and from memory. W is defined ahead of this file.
// A truth value is an i32 of all ones or all zeros; in memory it is a byte.

#define INLINE static inline __attribute__((always_inline))

// Any width is right on any processor. The processor's own width gets its instructions, in these registers.
#if W == 16 && defined(__AVX512F__) && defined(__AVX512VL__)
#define AVX512 1
#define REGISTER "v"
#elif W == 8 && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define AVX2 1
#define REGISTER "x"
#elif W == 4 && defined(__aarch64__)
#define NEON 1
#endif

typedef float f32;
typedef double f64;
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

template <class T> struct Vector;
#define VECTOR(T)                                              \
  typedef T v##T __attribute__((vector_size(W * sizeof(T))));  \
  template <> struct Vector<T> { typedef v##T type; };
VECTOR(f32) VECTOR(f64) VECTOR(i8) VECTOR(u8) VECTOR(i16) VECTOR(u16) VECTOR(i32) VECTOR(u32) VECTOR(i64) VECTOR(u64)
template <class T> using Of = typename Vector<T>::type;

#define convert __builtin_convertvector
#define EACH_LANE(l) for (int l = 0; l < W; ++l)

#if W == 16
#define LANES(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#define HALF_LANES(v, l) v[l], v[l + 1], v[l + 2], v[l + 3], v[l + 4], v[l + 5], v[l + 6], v[l + 7]
#elif W == 8
#define LANES(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#define HALF_LANES(v, l) v[l], v[l + 1], v[l + 2], v[l + 3]
#else
#define LANES(f) f(0), f(1), f(2), f(3)
#define HALF_LANES(v, l) v[l], v[l + 1]
#endif

// Lane l of the result is lane f(l) of a followed by b.
#ifdef __clang__
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, LANES(f))
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, vi32{LANES(f)})
#endif

#define ITSELF(l) l
#define IOTA (vi32{LANES(ITSELF)})
#define JUST_X(l) x
template <class T> INLINE Of<T> splat(T x) { return Of<T>{LANES(JUST_X)}; }

template <class To, class From> INLINE To bits(From x) {
  To y;
  __builtin_memcpy(&y, &x, sizeof y);
  return y;
}

template <class T> INLINE Of<T> load(const T* p) {
  typedef T Unaligned __attribute__((vector_size(W * sizeof(T)), aligned(1)));
  return *(const Unaligned*)p;
}

template <class T> INLINE void store(T* p, Of<T> x) {
  typedef T Unaligned __attribute__((vector_size(W * sizeof(T)), aligned(1)));
  *(Unaligned*)p = x;
}

// The first n lanes only. No memory beyond them is touched.
template <class T> INLINE Of<T> load(const T* p, i64 n) {
  if (n == W) return load(p);
  Of<T> x = {};
#if AVX512
  if constexpr (sizeof(T) == 4) {
    asm volatile("vmovups (%1), %0%{%2%}%{z%}" : "=v"(x) : "r"(p), "Yk"(u16((1 << n) - 1)) : "memory");
    return x;
  }
#elif AVX2
  if constexpr (sizeof(T) == 4) {
    asm volatile("vmaskmovps (%1), %2, %0" : "=x"(x) : "r"(p), "x"(IOTA < i32(n)) : "memory");
    return x;
  }
#endif
  for (int l = 0; l < n; ++l) x[l] = p[l];
  return x;
}

template <class T> INLINE void store(T* p, Of<T> x, i64 n) {
  if (n == W) return store(p, x);
#if AVX512
  if constexpr (sizeof(T) == 4) {
    asm volatile("vmovups %0, (%1)%{%2%}" : : "v"(x), "r"(p), "Yk"(u16((1 << n) - 1)) : "memory");
    return;
  }
#endif
  for (int l = 0; l < n; ++l) p[l] = x[l];
}

// Exchanges the off-diagonal blocks of side S within a pair of rows.
template <int S> INLINE void exchange(vf32& a, vf32& b) {
#define LOW(l) (l & S ? W + l - S : l)
#define HIGH(l) (l & S ? W + l : l + S)
  vf32 low = SHUFFLE(a, b, LOW), high = SHUFFLE(a, b, HIGH);
  a = low, b = high;
}

template <int S> INLINE void transpose(vf32* rows) {
#pragma GCC unroll 16
  EACH_LANE(r) if (!(r & S)) exchange<S>(rows[r], rows[r + S]);
  if constexpr (S > 1) transpose<S / 2>(rows);
}

// tile[column][row] = p[row * stride + column]
static __attribute__((noinline, unused)) void load_tile(vf32* tile, const f32* p, i64 stride, i64 rows, i64 columns) {
  vf32 x[W];
  if (rows == W && columns == W) {
#pragma GCC unroll 16
    EACH_LANE(r) x[r] = load(p + r * stride);
  } else {
    EACH_LANE(r) tile[r] = r < rows ? load(p + r * stride, columns) : vf32{};
#pragma GCC unroll 16
    EACH_LANE(r) x[r] = tile[r];
  }
  transpose<W / 2>(x);
#pragma GCC unroll 16
  EACH_LANE(r) tile[r] = x[r];
}

// Lane r combines all lanes of rows[r], of which there are W.
template <int S = W / 2, class F> INLINE vf32 across_each(const vf32* rows, F combine) {
  vf32 halves[S];
#pragma GCC unroll 8
  for (int r = 0; r < S; ++r) {
    vf32 low = rows[r], high = rows[r + S];
    exchange<S>(low, high), halves[r] = combine(low, high);
  }
  if constexpr (S > 1) return across_each<S / 2>(halves, combine);
  else return halves[0];
}

// Combines all lanes of x.
template <int S = W / 2, class V, class F> INLINE auto across(V x, F combine) {
#define PARTNER(l) (l ^ S)
#define PARTNER_OF_X(l) x[PARTNER(l)]
  x = combine(x, V{LANES(PARTNER_OF_X)});
  if constexpr (S > 1) return across<S / 2>(x, combine);
  else return x[0];
}
