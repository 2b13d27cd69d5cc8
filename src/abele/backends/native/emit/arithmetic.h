// The operations that kernels use, each for single numbers and for vectors.
// Products and sums are fused only where `fused` says so: a value computed twice must come out the same both times.

INLINE vf32 fused(vf32 a, vf32 b, vf32 c) {
#ifdef REGISTER
  asm("vfmadd231ps %2, %1, %0" : "+" REGISTER(c) : REGISTER(a), REGISTER(b));
  return c;
#elif NEON
  asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return a * b + c;
#endif
}

// The same, where the result may take the first operand's register and the third is a constant.
INLINE vf32 horner(vf32 a, vf32 b, vf32 c) {
#if AVX2 || AVX512
  asm("vfmadd213ps %2, %1, %0" : "+" REGISTER(a) : REGISTER(b), REGISTER "m"(c));
  return a;
#else
  return fused(a, b, c);
#endif
}

INLINE i32 truth(bool x) { return -i32(x); }
template <class V> INLINE vi32 truth(V x) { return convert(x, vi32); }

// Whether any lane is negative, as a true one is.
INLINE bool any(vi32 x) {
#if AVX512 && defined(__AVX512DQ__)
  u16 signs;
  asm("vpmovd2m %1, %0" : "=k"(signs) : "v"(x));
  return signs;
#elif AVX2
  return __builtin_ia32_movmskps256(vf32(x));
#elif NEON
  asm("sminv %s0, %0.4s" : "+w"(x));
  return x[0] < 0;
#else
  return across(x, [](vi32 a, vi32 b) { return a | b; }) < 0;
#endif
}

template <class T> INLINE T op_where(i32 chosen, T a, T b) { return chosen ? a : b; }
template <class V> INLINE V op_where(vi32 chosen, V a, V b) {
  if constexpr (sizeof(V) == sizeof(vi32)) return chosen < 0 ? a : b;
  else return V((convert(chosen, vi64) & vi64(a)) | (~convert(chosen, vi64) & vi64(b)));
}

// A vector of 64-bit numbers fills two registers. GCC would compare it a lane at a time.
template <class V, class F> INLINE auto compare(V a, V b, F relation) {
  if constexpr (sizeof(V) == sizeof(vi64)) {
    typedef __typeof__(a[0]) Half __attribute__((vector_size(sizeof(vi32))));
#define LOW_HALF(v) Half{HALF_LANES(v, 0)}
#define HIGH_HALF(v) Half{HALF_LANES(v, W / 2)}
    vi32 low = vi32(relation(LOW_HALF(a), LOW_HALF(b))), high = vi32(relation(HIGH_HALF(a), HIGH_HALF(b)));
#define EVEN(l) (2 * l)
    return SHUFFLE(low, high, EVEN);
  } else return truth(relation(a, b));
}

#define BINARY(name, result) template <class T> INLINE auto op_##name(T a, T b) { return result; }
BINARY(add, a + b) BINARY(sub, a - b) BINARY(mul, a * b) BINARY(div, a / b)
BINARY(and, a & b) BINARY(or, a | b) BINARY(xor, a ^ b)
#define COMPARISON(name, sign) BINARY(name, compare(a, b, [](auto x, auto y) { return x sign y; }))
COMPARISON(lt, <) COMPARISON(le, <=) COMPARISON(gt, >) COMPARISON(ge, >=) COMPARISON(eq, ==) COMPARISON(ne, !=)
// The second, unless the first is clearly so. GCC would compare and then blend.
template <class T> INLINE T larger(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return a < b ? a : b; }
#ifdef REGISTER
template <> inline __attribute__((always_inline)) vf32 larger(vf32 a, vf32 b) { asm("vmaxps %2, %1, %0" : "=" REGISTER(a) : REGISTER(a), REGISTER(b)); return a; }
template <> inline __attribute__((always_inline)) vf32 smaller(vf32 a, vf32 b) { asm("vminps %2, %1, %0" : "=" REGISTER(a) : REGISTER(a), REGISTER(b)); return a; }
#endif
// A NaN on either side wins.
BINARY(max, a != a ? a : larger(a, b)) BINARY(min, a != a ? a : smaller(a, b))
template <class T> INLINE T op_neg(T x) { return -x; }
template <class T> INLINE T op_not(T x) { return ~x; }

#define BY_LANE_1(name, V) INLINE V name(V x) { EACH_LANE(l) x[l] = name(x[l]); return x; }
#define BY_LANE_2(name, V) INLINE V name(V a, V b) { EACH_LANE(l) a[l] = name(a[l], b[l]); return a; }
#define FROM_LIBM(name, function)                                    \
  INLINE f32 op_##name(f32 x) { return __builtin_##function##f(x); } \
  INLINE f64 op_##name(f64 x) { return __builtin_##function(x); }    \
  BY_LANE_1(op_##name, vf64)
FROM_LIBM(sin, sin) FROM_LIBM(cos, cos) FROM_LIBM(tan, tan) FROM_LIBM(atan, atan)
FROM_LIBM(log2, log2) FROM_LIBM(log10, log10) FROM_LIBM(exp2, exp2) FROM_LIBM(erfc, erfc) BY_LANE_1(op_erfc, vf32)
FROM_LIBM(exp, exp) FROM_LIBM(expm1, expm1) FROM_LIBM(log, log) FROM_LIBM(log1p, log1p)
FROM_LIBM(tanh, tanh) FROM_LIBM(erf, erf) FROM_LIBM(sqrt, sqrt) FROM_LIBM(abs, fabs)
FROM_LIBM(floor, floor) FROM_LIBM(ceil, ceil) FROM_LIBM(trunc, trunc) FROM_LIBM(round, rint)
#define BINARY_FROM_LIBM(name)                                             \
  INLINE f32 op_##name(f32 a, f32 b) { return __builtin_##name##f(a, b); } \
  INLINE f64 op_##name(f64 a, f64 b) { return __builtin_##name(a, b); }    \
  BY_LANE_2(op_##name, vf64)
BINARY_FROM_LIBM(pow) BINARY_FROM_LIBM(fmod) BINARY_FROM_LIBM(atan2)

#ifdef REGISTER
#define INSTRUCTION(name, x86, arm) INLINE vf32 op_##name(vf32 x) { asm(x86 " %0, %0" : "+" REGISTER(x)); return x; }
#elif NEON
#define INSTRUCTION(name, x86, arm) INLINE vf32 op_##name(vf32 x) { asm(arm " %0.4s, %0.4s" : "+w"(x)); return x; }
#else
#define INSTRUCTION(name, x86, arm) BY_LANE_1(op_##name, vf32)
#endif
#if AVX512
#define ROUNDING "vrndscaleps"
#else
#define ROUNDING "vroundps"
#endif
INSTRUCTION(sqrt, "vsqrtps", "fsqrt") INSTRUCTION(round, ROUNDING " $8,", "frintn")
INSTRUCTION(floor, ROUNDING " $9,", "frintm") INSTRUCTION(ceil, ROUNDING " $10,", "frintp")
INSTRUCTION(trunc, ROUNDING " $11,", "frintz")

INLINE vf32 op_abs(vf32 x) { return vf32(vi32(x) & 0x7FFFFFFF); }
INLINE vf32 with_sign_of(vf32 size, vf32 x) { return vf32(vi32(size) | (vi32(x) & ~0x7FFFFFFF)); }
INLINE vf32 limit(vf32 x, f32 low, f32 high) { return smaller(splat(high), larger(splat(low), x)); }

// Coefficients run from the highest power down.
template <class... Rest> INLINE vf32 polynomial(vf32 x, f32 highest, Rest... rest) {
  vf32 sum = splat(highest);
  ((sum = horner(sum, x, splat(f32(rest)))), ...);
  return sum;
}

INLINE vf32 small_expm1(vf32 x) {
  return fused(polynomial(x, 0.00138825097f, 0.00836658012, 0.0416672006, 0.166665435, 0.49999997), x * x, x);
}
// exp(x) is 2^n * (1 + excess). The low bits of `exponent` hold n + bias.
struct Exponential { vu32 exponent; vf32 excess; };
INLINE Exponential exponential(vf32 x, int bias) {
  const f32 whole = 0x1.8p23f + bias;
  vf32 shifted = fused(x, splat(1.44269504f), splat(whole)), n = shifted - whole;
  vf32 r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));
  return {vu32(shifted), small_expm1(r)};
}
// The bias is 254. Two factors of about 2^(n / 2) reach every result, denormal ones too. At n = -254 both are zero.
INLINE vf32 with_exponent(Exponential x) {
#if AVX512
  asm("vscalefps %2, %1, %0" : "=v"(x.excess) : "v"(x.excess + 1.0f), "v"(vf32(x.exponent) - (0x1.8p23f + 254)));
  return x.excess;
#else
  vu32 first = x.exponent >> 1 << 23, second = (x.exponent << 23) - first;
  return fused(x.excess, vf32(first), vf32(first)) * vf32(second);
#endif
}
INLINE vf32 op_exp(vf32 x) { return with_exponent(exponential(limit(x, -176.0f, 89.0f), 254)); }
// Half of expm1(x), for x from -87.5 to 89. Halving keeps 2^128 in range.
INLINE vf32 half_expm1(vf32 x) {
  auto [exponent, excess] = exponential(x, 126);
  vf32 scale = vf32(exponent << 23);
  return fused(excess, scale, scale - 0.5f);
}
INLINE vf32 op_expm1(vf32 x) { return op_abs(x) < 0x1p-26f ? x : half_expm1(limit(x, -87.5f, 89.0f)) * 2.0f; }
INLINE vf32 op_tanh(vf32 x) {
  vf32 half = half_expm1(limit(op_abs(x), 0.0f, 10.0f) * 2.0f);
  return with_sign_of(half / (half + 1.0f), x);
}
// The logarithm of x * 2^shift, for an x that is positive and normal.
INLINE vf32 normal_log(vf32 x, vi32 shift) {
  // x is m * 2^n with m within a factor of root 2 of 1, and log(m) is 2 * atanh((m - 1) / (m + 1)).
  vi32 exponent = (vi32(x) - 0x3F3504F3) >> 23;
  vf32 m = vf32(vu32(x) - (vu32(exponent) << 23)), n = convert(exponent + shift, vf32), s = (m - 1.0f) / (m + 1.0f);
  vf32 y = fused(s * s * s, polynomial(s * s, 2 / 9.f, 2 / 7., 2 / 5., 2 / 3.), n * -2.12194440e-4f);
  return fused(n, splat(0.693359375f), y + 2.0f * s);
}
INLINE vf32 op_log(vf32 x) {
  if (__builtin_expect(!any((vi32(x) - 0x00800000) | (0x7F7FFFFF - vi32(x))), 1)) return normal_log(x, vi32{});
  // The bits of a denormal number count units of 2^-149.
  vi32 denormal = vi32(x) < 0x00800000;
  vf32 y = normal_log(denormal ? convert(vi32(x), vf32) : x, denormal & -149);
  y = x < __builtin_inff() ? y : x;
  y = x == 0.0f ? splat(-__builtin_inff()) : y;
  return x < 0.0f ? splat(__builtin_nanf("")) : y;
}
INLINE vf32 op_log1p(vf32 x) {
  vf32 sum = x + 1.0f;
  return (sum == 1.0f) | (sum == __builtin_inff()) ? x : op_log(sum) * (x / (sum - 1.0f));
}
INLINE vf32 op_erf(vf32 x) {
  vf32 square = x * x;
  vf32 above = polynomial(square, -2.72614225801306e-10f, 2.77068142495902e-08, -2.10102402082508e-06,
                          -5.69250639462346e-05, -7.34990630326855e-04, -2.95459980854025e-03, -1.60960333262415e-02);
  vf32 below = polynomial(square, -1.45660718464996e-05f, -2.13374055278905e-04, -1.68282697438203e-03,
                          -7.37332916720468e-03, -1.42647390514189e-02);
  return square > 14.5f ? with_sign_of(splat(1.0f), x) : limit(x * (above / below), -1.0f, 1.0f);
}

// Where `hard` is true, the C library's result takes the place of `y`.
template <class F> static __attribute__((noinline, cold)) vf32 by_libm(vi32 hard, vf32 y, vf32 a, vf32 b, F function) {
  EACH_LANE(l) if (hard[l]) y[l] = function(a[l], b[l]);
  return y;
}
template <class F> INLINE vf32 mended(vi32 hard, vf32 y, vf32 a, vf32 b, F function) {
  return __builtin_expect(any(hard), 0) ? by_libm(hard, y, a, b, function) : y;
}

// |x| is a number of quarter turns and a rest, with this sine and cosine. Float64 finds the rest, for |x| below 2^28.
struct Angle { vi32 quarters; vf32 sine, cosine; };
INLINE Angle angle(vf32 x) {
  vf64 size = convert(op_abs(x), vf64), n = size * 0.63661977236758134 + 0x1.8p52 - 0x1.8p52;
  vf32 r = convert(size - n * 1.57079631090164184570 - n * 1.58932547735281966916e-8, vf32), z = r * r;
  return {convert(n, vi32), fused(polynomial(z, -1.9515295891e-4f, 8.3321608736e-3, -1.6666654611e-1), z * r, r),
          polynomial(z, 2.443315711809948e-5f, -1.388731625493765e-3, 4.166664568298827e-2, -0.5, 1.0)};
}
// Negates where `flips` is negative.
INLINE vf32 flipped(vf32 x, vi32 flips) { return vf32(vi32(x) ^ (flips & ~0x7FFFFFFF)); }
#define OF_ANGLE(name, result)                                                                   \
  INLINE vf32 op_##name(vf32 x) {                                                                \
    auto [quarters, sine, cosine] = angle(x);                                                    \
    const vi32 odd = quarters << 31;                                                             \
    return mended(op_abs(x) >= 0x1p28f, result, x, x, [](f32 a, f32) { return op_##name(a); }); \
  }
OF_ANGLE(sin, flipped(op_where(odd, cosine, sine), quarters << 30 ^ vi32(x)))
OF_ANGLE(cos, flipped(op_where(odd, sine, cosine), (quarters + 1) << 30))
OF_ANGLE(tan, flipped(op_where(odd, cosine, sine) / op_where(odd, sine, cosine), odd ^ vi32(x)))

INLINE vf32 op_atan(vf32 x) {
  // The tangents of 3/8 and 1/8 of pi divide the ranges.
  vf32 size = op_abs(x);
  vi32 high = size > 2.41421356f, middle = size > 0.414213562f;
  vf32 r = (high ? splat(-1.0f) : middle ? size - 1.0f : size) / (high ? size : middle ? size + 1.0f : splat(1.0f));
  vf32 series = polynomial(r * r, 8.05374449538e-2f, -1.38776856032e-1, 1.99777106478e-1, -3.33329491539e-1);
  vf32 eighths = high ? splat(2.0f) : middle ? splat(1.0f) : vf32{};
  return with_sign_of(fused(series, r * r * r, eighths * -2.18556941e-8f) + r + eighths * 0.785398185f, x);
}
INLINE vf32 op_atan2(vf32 y, vf32 x) {
  vf32 size = op_atan((y == 0.0f) & (x == x) ? vf32{} : op_abs(y) == op_abs(x) ? splat(1.0f) : op_abs(y / x));
  return with_sign_of(op_where(vi32(x), -8.74227766e-8f - size + 3.14159274f, size), y);
}

INLINE vf32 op_fmod(vf32 a, vf32 b) {
  vf64 top = convert(a, vf64), bottom = convert(b, vf64), ratio = top / bottom;
  vf32 rest = convert(top - convert(convert(ratio, vi32), vf64) * bottom, vf32);
  vi32 exact = (op_abs(convert(ratio, vf32)) < 0x1p28f) & (op_abs(b) < __builtin_inff());
  return mended(~exact, with_sign_of(op_abs(rest), a), a, b, [](f32 a, f32 b) { return op_fmod(a, b); });
}

// log2(x) is `whole` + 2 / log(2) * atanh((m - 1) / (m + 1)). `whole` is not finite if the logarithm is not.
struct Binade { vf32 whole, m; };
INLINE Binade binade(vf32 x) {
  vi32 denormal = x < 0x1p-126f;
  vf32 normal = denormal ? x * 0x1p24f : x;
  vi32 exponent = (vi32(normal) - 0x3F3504F3) >> 23;
  vf32 n = convert(exponent + (denormal & -24), vf32);
  n = x == 0.0f ? splat(-__builtin_inff()) : x < 0.0f ? splat(__builtin_nanf("")) : x < __builtin_inff() ? n : x;
  return {n, vf32(vu32(normal) - (vu32(exponent) << 23))};
}
INLINE vf32 log_near_one(vf32 m, f64 unit) {
  vf32 s = (m - 1.0f) / (m + 1.0f);
  return s * polynomial(s * s, f32(unit * 2 / 9), unit * 2 / 7, unit * 2 / 5, unit * 2 / 3, unit * 2);
}
INLINE vf32 op_log2(vf32 x) {
  auto [whole, m] = binade(x);
  return whole + log_near_one(m, 1.4426950408889634);
}
INLINE vf32 op_log10(vf32 x) {
  auto [whole, m] = binade(x);
  return fused(whole, splat(0.301025391f), fused(whole, splat(4.60503898e-6f), log_near_one(m, 0.4342944819032518)));
}
INLINE vf32 op_exp2(vf32 x) {
  x = limit(x, -254.0f, 129.0f);
  vf32 shifted = x + (0x1.8p23f + 254);
  return with_exponent({vu32(shifted), small_expm1((x - (shifted - (0x1.8p23f + 254))) * 0.693147182f)});
}

// Powers go through float64, so that one which is a whole number is exact.
template <class... Rest> INLINE vf64 polynomial(vf64 x, f64 highest, Rest... rest) {
  vf64 sum = splat(highest);
  ((sum = sum * x + f64(rest)), ...);
  return sum;
}
INLINE vf32 positive_power(vf32 x, vf32 y) {
  auto [whole, m] = binade(x);
  vf64 s = convert(m - 1.0f, vf64) / (convert(m, vf64) + 1.0);
  vf64 series = polynomial(s * s, 1 / 13., 1 / 11., 1 / 9., 1 / 7., 1 / 5., 1 / 3., 1);
  vf64 log = (convert(whole, vf64) + s * 2.8853900817779268 * series) * convert(y, vf64);
  vf64 shifted = log + (0x1.8p52 + 1023), r = (log - (shifted - (0x1.8p52 + 1023))) * 0.69314718055994531;
  series = polynomial(r, 1 / 362880., 1 / 40320., 1 / 5040., 1 / 720., 1 / 120., 1 / 24., 1 / 6., 0.5, 1, 1);
  vf32 rough = convert(log, vf32), result = convert(series * vf64(vu64(shifted) << 52), vf32);
  return rough > 200.0f ? splat(__builtin_inff()) : rough < -200.0f ? vf32{} : result;
}
INLINE vf32 op_pow(vf32 x, vf32 y) {
  vi32 whole = op_trunc(y) == y, odd = whole & (op_trunc(y * 0.5f) != y * 0.5f);
  vi32 one = (y == 0.0f) | (x == 1.0f) | ((x == -1.0f) & whole);
  vf32 size = one ? splat(1.0f) : positive_power(op_abs(x), y);
  return (x < 0.0f) & (x > -__builtin_inff()) & ~whole ? splat(__builtin_nanf("")) : flipped(size, vi32(x) & odd);
}

// A divisor of zero is reported by a check of its own, so here it only must not trap.
#define INTEGERS(T, Unsigned)                                                                                \
  INLINE T op_abs(T x) { return x < 0 ? -x : x; }                                                            \
  INLINE v##T op_abs(v##T x) { return x < 0 ? -x : x; }                                                      \
  INLINE T op_shift_right(T a, T b) { return T(Unsigned(a) >> b); }                                          \
  INLINE v##T op_shift_right(v##T a, v##T b) { return v##T(v##Unsigned(a) >> v##Unsigned(b)); }              \
  INLINE T op_shift_left(T a, T b) { return T(Unsigned(a) << b); }                                           \
  INLINE v##T op_shift_left(v##T a, v##T b) { return v##T(v##Unsigned(a) << v##Unsigned(b)); }               \
  INLINE T op_trunc_divide(T a, T b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }                           \
  INLINE T op_floor_divide(T a, T b) { T q = op_trunc_divide(a, b); return q - (q * b != a && (a ^ b) < 0); } \
  INLINE T op_remainder(T a, T b) { return a - op_floor_divide(a, b) * b; }                                  \
  BY_LANE_2(op_trunc_divide, v##T) BY_LANE_2(op_floor_divide, v##T) BY_LANE_2(op_remainder, v##T)
INTEGERS(i32, u32) INTEGERS(i64, u64)

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 clamp(i64 x, i64 size) { return x < 0 ? 0 : least(x, size - 1); }
INLINE i64 quotient(i64 a, i64 b) { return (a < 0 ? a - b + 1 : a) / b; }

// SplitMix64 over three words, as `abele.trace.random.mix`.
INLINE i64 op_mix(i64 seed, i64 count, i64 site) {
  u64 x = 0;
  const i64 words[] = {seed, count, site};
  for (i64 word : words) {
    x += word + 0x9E3779B97F4A7C15ull;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    x ^= x >> 31;
  }
  return x;
}

#ifdef REGISTER
INLINE vf32 from_f16(vu16 x) { vf32 y; asm("vcvtph2ps %1, %0" : "=" REGISTER(y) : REGISTER(x)); return y; }
INLINE vu16 to_f16(vf32 x) { vu16 y; asm("vcvtps2ph $8, %1, %0" : "=" REGISTER(y) : REGISTER(x)); return y; }
#elif NEON
INLINE vf32 from_f16(vu16 x) { vf32 y; asm("fcvtl %0.4s, %1.4h" : "=w"(y) : "w"(x)); return y; }
INLINE vu16 to_f16(vf32 x) { vu16 y; asm("fcvtn %0.4h, %1.4s" : "=w"(y) : "w"(x)); return y; }
#else
INLINE vf32 from_f16(vu16 x) {
  vi32 wide = convert(x, vi32), size = wide & 0x7FFF;
  vi32 y = (size << 13) + (size >= 0x7C00 ? splat(224 << 23) : splat(112 << 23));
  y = size < 0x400 ? vi32(convert(size, vf32) * 0x1p-24f) : y;
  return with_sign_of(vf32(y), vf32(vu32(wide) << 16));
}
INLINE vu16 to_f16(vf32 x) {
  vi32 size = vi32(op_abs(x)), y = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  y = size < 113 << 23 ? vi32(vf32(size) + 0.5f) - (126 << 23) : y;
  y = size >= 143 << 23 ? (x != x ? splat(0x7E00) : splat(0x7C00)) : y;
  return convert(y | (vi32(x) >> 16 & 0x8000), vu16);
}
#endif
INLINE vf32 from_bf16(vu16 x) { return vf32(convert(x, vu32) << 16); }
INLINE vu16 to_bf16(vf32 x) {
  return convert(x != x ? splat(0x7FC0u) : (vu32(x) + 0x7FFF + (vu32(x) >> 16 & 1)) >> 16, vu16);
}
#define ONE_LANE(name, From) INLINE auto name(From x) { return name(splat(x))[0]; }
ONE_LANE(from_f16, u16) ONE_LANE(to_f16, f32) ONE_LANE(from_bf16, u16) ONE_LANE(to_bf16, f32)

// GCC 12 converts between bytes and whole lanes in many steps.
template <class V> INLINE vi32 from_bytes(V x) {
#if AVX512 || AVX2
  vi32 y;
  if constexpr (__is_same(V, vi8)) asm("vpmovsxbd %1, %0" : "=" REGISTER(y) : REGISTER "m"(x));
  else asm("vpmovzxbd %1, %0" : "=" REGISTER(y) : REGISTER "m"(x));
  return y;
#else
  return convert(x, vi32);
#endif
}
template <class V> INLINE V to_bytes(vi32 x) {
#if AVX512
  V y;
  asm("vpmovdb %1, %0" : "=v"(y) : "v"(x));
  return y;
#else
  return convert(x, V);
#endif
}
