// Products of narrow numbers. packing.py says how their operands lie.

enum Dot { SCALED, WHOLE, HALVES, REALS, FLOAT16 };
constexpr i64 STEP = 64, COLUMNS = 16;
#define UNROLLED(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); ++i)

#if (AVX512 || AVX2) && defined(__AVX512VNNI__) && defined(__AVX512VL__)
#define VNNI "vpdpbusd"
#elif AVX2 && defined(__AVXVNNI__)
#define VNNI "%{vex%} vpdpbusd"
#endif
#if AVX2 || (AVX512 && defined(__AVX512BW__))
INLINE vi32 add_pairs(vi32 a, vi32 b) { asm("vpmaddwd %2, %1, %0" : "=" REGISTER(a) : REGISTER(a), REGISTER(b)); return a; }
// GCC would put plain sums off until the end of a block, and keep their terms in memory.
INLINE vi32 add(vi32 sum, vi32 x) { asm volatile("vpaddd %1, %0, %0" : "+" REGISTER(sum) : REGISTER(x)); return sum; }
// The sums of pairs must fit 16 bits.
INLINE vi32 add_quads(vi32 u, vi32 s) {
  asm("vpmaddubsw %2, %1, %0" : "=" REGISTER(u) : REGISTER(u), REGISTER(s));
  return add_pairs(u, splat(0x10001));
}
#define PAIRS 1
#endif

template <Dot D, int B, int SIZE, int R, int C, int RISE, int BEND> struct Packing {
  static constexpr Dot DOT = D;
  static constexpr int BITS = B, BLOCK = SIZE, ROW = R, COLUMN = C;
  static constexpr int EACH = 32 / BITS, CODES = STEP / EACH, BLOCKS = STEP / BLOCK, HALF = 1 << (BITS - 1);
  static constexpr bool OFFSETS = DOT == REALS && COLUMN > CODES + BLOCKS;

  // Where a number lies in its word. Four in a row take a byte each, so one mask gives all of them.
  static constexpr int shift(int e) { return BITS == 16 ? 16 * e : e % 4 * 8 + e / 4 * 4; }

  INLINE vf32 level(vf32 c) { return BEND ? op_round(c * (RISE / 1024.0f + BEND / 1024.0f * c * c)) : c; }

  // A byte is a level plus ZERO. Either `dot` takes that off again, or a first sum makes up for it.
  static constexpr int ZERO = BITS == 8 ? 128 : 64;
#ifdef VNNI
  static constexpr bool SIGNED = false;
#else
  static constexpr bool SIGNED = BITS == 8;
#endif

  // Of the codes in the low halves of bytes, which lie with HALF added.
  static constexpr int byte_of(int u) { return ZERO + ((u - HALF) * (RISE + BEND * (u - HALF) * (u - HALF)) + 512 >> 10); }
  INLINE vi32 bytes(vi32 codes) {
#define FOUR_BYTES(l) byte_of(l % 4 * 4) | byte_of(l % 4 * 4 + 1) << 8 | byte_of(l % 4 * 4 + 2) << 16 | byte_of(l % 4 * 4 + 3) << 24
    constexpr vi32 table = {LANES(FOUR_BYTES)};
#if AVX512 && defined(__AVX512VBMI__)
    asm("vpermb %1, %2, %0" : "=v"(codes) : "v"(table), "v"(codes));
#elif PAIRS
    asm("vpshufb %2, %1, %0" : "=" REGISTER(codes) : REGISTER(table), REGISTER(codes & 0x0F0F0F0F));
#elif NEON
    asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(codes) : "w"(table), "w"(codes & 0x0F0F0F0F));
#else
    for (int i = 0; i < 4 * W; ++i) ((u8*)&codes)[i] = ((const u8*)&table)[((u8*)&codes)[i] & 15];
#endif
    return codes;
  }

  // Adds to each lane the products of such bytes with signed ones. Nothing saturates.
  INLINE vi32 dot(vi32 sum, vi32 w, vi32 a) {
    if constexpr (SIGNED) w ^= i32(0x80808080);
#ifdef VNNI
    asm(VNNI " %2, %1, %0" : "+" REGISTER(sum) : REGISTER(w), REGISTER(a));
#elif PAIRS
    if constexpr (!SIGNED) return add(sum, add_quads(w, a));
#if AVX2
    if constexpr (DOT == SCALED) {  // No row holds -128, so it can take the weights' signs.
      vi32 size;
      asm("vpabsb %1, %0" : "=x"(size) : "x"(w));
      asm("vpsignb %2, %1, %0" : "=x"(a) : "x"(a), "x"(w));
      return add(sum, add_quads(size, a));
    }
#endif
    typedef i16 Halves __attribute__((vector_size(sizeof(vi32))));
    sum = add(sum, add_pairs(vi32(Halves(w) << 8 >> 8), vi32(Halves(a) << 8 >> 8)));
    sum = add(sum, add_pairs(vi32(Halves(w) >> 8), vi32(Halves(a) >> 8)));
#elif NEON && defined(__ARM_FEATURE_DOTPROD)
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(a));
#elif NEON
    vi32 low, high;
    asm("smull %0.8h, %2.8b, %3.8b\n smull2 %1.8h, %2.16b, %3.16b\n saddlp %0.4s, %0.8h\n saddlp %1.4s, %1.8h\n"
        "addp %0.4s, %0.4s, %1.4s" : "=&w"(low), "=&w"(high) : "w"(w), "w"(a));
    asm volatile("add %0.4s, %0.4s, %1.4s" : "+w"(sum) : "w"(low));
#else
    UNROLLED(e, 4) sum += (w << 8 * e >> 24) * (a << 8 * e >> 24);
#endif
    return sum;
  }
};

INLINE vf32 low_half(vi32 x) { return vf32(x << 16); }
INLINE vf32 high_half(vi32 x) { return vf32(x & ~0xFFFF); }

INLINE vf32 dot_halves(vi32 w, vi32 a, vf32 sum) {
#if AVX512 && defined(__AVX512BF16__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(a));
  return sum;
#else
  return fused(high_half(w), high_half(a), fused(low_half(w), low_half(a), sum));
#endif
}

template <i64 SIZE, i64 STRIDE, i64... OUTER> INLINE i64 walked(u64 step) {
  if constexpr (sizeof...(OUTER)) return step % SIZE * STRIDE + walked<OUTER...>(step / SIZE);
  else return step * STRIDE;
}

// Fills `sums` with M rows of N vectors. Of the TURNS tiles that pass these panels, each fetches its share of the next ones.
// WALK has the size of each loop over steps, from the innermost, and how many words it moves along a row.
template <class P, int M, int N, i64 STEPS, i64 TURNS, i64... WALK>
static __attribute__((noinline, noclone)) void narrow_tile(const i32* const* starts, const i32* b, f32* sums, i64 pitch, i64 turn) {
  const i32* rows[M];
  UNROLLED(m, M) rows[m] = starts[m];
  constexpr i64 PANEL = STEPS * P::COLUMN * COLUMNS, PANELS = N * W / COLUMNS;
#define CELLS UNROLLED(m, M) UNROLLED(n, N)
  auto word = [&](int n, i64 j) __attribute__((always_inline)) {
    return load(b + n * W / COLUMNS * PANEL + j * COLUMNS + n * W % COLUMNS);
  };
  constexpr i64 WORDS = P::CODES / P::BLOCKS, AT_ONCE = P::DOT == SCALED ? WORDS : P::DOT == REALS ? 1 : P::DOT == FLOAT16 ? 2 : 4;
  constexpr i64 TRIPS = P::CODES / AT_ONCE, SHARE = (PANELS * P::COLUMN * COLUMNS + TRIPS * TURNS - 1) / (TRIPS * TURNS);
  const i32* ahead = b + (TURNS > 1 ? PANELS * PANEL : 4096) + turn * STEPS * TRIPS * SHARE;
  vi32 whole[M][N], w[N];
  // A small tile keeps several sums, so that no step waits for the last one's result.
  constexpr int CHAINS = M * N > 2 ? 1 : 4;
  vf32 real[M][N][CHAINS];
#define ADD_TO(chain, dot, x, y) real[m][n][(chain) % CHAINS] = dot(x, y, real[m][n][(chain) % CHAINS])
  CELLS {
    if constexpr (P::DOT == WHOLE) whole[m][n] = P::SIGNED ? word(n, STEPS * P::COLUMN - 1) : vi32{};
    else UNROLLED(c, CHAINS) real[m][n][c] = vf32{};
  }
#pragma GCC unroll 1
  for (i64 step = 0; step < STEPS; ++step, b += P::COLUMN * COLUMNS) {
    const i64 at = walked<WALK...>(step);
#pragma GCC unroll 1
    for (i64 block = 0; block < P::BLOCKS; ++block) {
      if constexpr (P::DOT == SCALED) CELLS whole[m][n] = splat(rows[m][at + STEP / 4 + P::BLOCKS + block]);
#pragma GCC unroll 1
      for (i64 first = 0; first < WORDS; first += AT_ONCE, ahead += SHARE) UNROLLED(i, AT_ONCE) {
        const i64 j = block * WORDS + first + i;
        for (i64 line = i; line * COLUMNS < SHARE; line += AT_ONCE) __builtin_prefetch(ahead + line * COLUMNS, 0, 2);
        if constexpr (P::DOT == HALVES) {
          UNROLLED(n, N) w[n] = word(n, j);
          CELLS ADD_TO(i, dot_halves, w[n], splat(rows[m][at + j]));
        } else if constexpr (P::DOT == FLOAT16) {
          UNROLLED(e, 2) {
            vf32 x[N];
            UNROLLED(n, N) x[n] = from_f16(load((const u16*)(b + n * W / COLUMNS * PANEL) + (2 * j + e) * COLUMNS + n * W % COLUMNS));
            CELLS ADD_TO(2 * i + e, fused, x[n], splat(((const f32*)rows[m])[at + 2 * j + e]));
          }
        } else if constexpr (P::DOT == REALS) {
          UNROLLED(e, P::EACH) {
            vf32 x[N];
            UNROLLED(n, N) {
              const vf32 code = convert(word(n, j) << (32 - P::BITS - P::shift(e)) >> (32 - P::BITS), vf32);
              const vf32 scale = vf32(word(n, P::CODES + block));
              x[n] = P::OFFSETS ? fused(code, scale, vf32(word(n, P::CODES + P::BLOCKS + block))) : code * scale;
            }
            CELLS ADD_TO(e, fused, x[n], splat(((const f32*)rows[m])[at + j * P::EACH + e]));
            asm volatile("" ::: "memory");  // Keeping the words and the scales in registers would push out the sums.
          }
        } else {
          UNROLLED(h, P::EACH / 4) {
            UNROLLED(n, N) w[n] = P::BITS == 8 ? word(n, j) : P::bytes(word(n, j) >> 4 * h);
            CELLS {
              const vi32 x = splat(rows[m][at + j * (P::EACH / 4) + h]);
              whole[m][n] = P::DOT == WHOLE ? P::dot(whole[m][n], x, w[n]) : P::dot(whole[m][n], w[n], x);
            }
            if constexpr (M > 2) asm volatile("" ::: "memory");
          }
        }
      }
      if constexpr (P::DOT == SCALED) {
        UNROLLED(n, N) w[n] = vi32(high_half(word(n, P::CODES + block / 2) << i32(block % 2 ? 0 : 16)));
        CELLS {
          const vf32 scale = vf32(w[n]) * splat(((const f32*)rows[m])[at + STEP / 4 + block]);
          ADD_TO(0, fused, convert(whole[m][n], vf32), scale);
        }
      }
    }
  }
  CELLS {
    UNROLLED(c, CHAINS - 1) real[m][n][0] += real[m][n][c + 1];
    store(sums + m * pitch + n * W, P::DOT == WHOLE ? vf32(whole[m][n]) : real[m][n][0]);
  }
}

// Packing. ops/formats.py states how numbers are rounded, and these must give the same ones.

constexpr f32 TINY = 0x1p-100f, PARTS = 512, WEIGHTS = 15;
INLINE vf32 inverse_of(vf32 scale, vf32 largest) { return op_where(op_abs(largest) < TINY, vf32{}, 1 / scale); }

// Vector v of a row of SIZE numbers, with zeros past its end.
template <i64 SIZE, class Read> INLINE vf32 padded(Read read, i64 row, i64 v) {
  if constexpr (SIZE % STEP == 0) return read(row, v);
  else return v * W < SIZE ? op_where(IOTA < i32(SIZE - v * W), read(row, v), vf32{}) : vf32{};
}

// Rounds `count` blocks of a row from the `first` on. What each needs of all its numbers is found for all at once.
template <class P, i64 DEPTH, class Read> INLINE void round_blocks(Read read, i64 row, i64 first, i64 count, i32* words) {
  constexpr i64 V = P::BLOCK / W;
  vf32 x[W][V], each[W];
  for (i64 b = 0; b < count; ++b) {
    vi32 size = {};  // As integers, a NaN is above all numbers.
#pragma GCC unroll 2
    for (i64 v = 0; v < V; ++v) x[b][v] = padded<DEPTH>(read, row, (first + b) * V + v), size = larger(size, vi32(op_abs(x[b][v])));
    each[b] = vf32(size);
  }
  for (i64 b = count; b < W; ++b) each[b] = vf32{};
  const vf32 largest = across_each(each, [](vf32 a, vf32 b) { return vf32(larger(vi32(a), vi32(b))); }), scale = largest / 127;
  const vf32 inverse = inverse_of(scale, largest), stored = scale + (scale - scale);
  for (i64 b = 0; b < count; ++b) {
    i32* to = words + u64(first + b) / P::BLOCKS * P::ROW;
    vi32 sum = {};
    UNROLLED(v, V) {
      const vi32 codes = convert(op_round(x[b][v] * inverse[b]), vi32);
      store((i8*)to + (u64(b) % P::BLOCKS * V + v) * W, to_bytes<vi8>(codes)), sum += codes;
    }
    each[b] = vf32(sum);
  }
  const vi32 sums = P::SIGNED ? vi32{} : -P::ZERO * vi32(across_each(each, [](vf32 a, vf32 b) { return vf32(vi32(a) + vi32(b)); }));
  for (u64 b = 0; b < count; ++b) {
    i32* to = words + (first + b) / P::BLOCKS * P::ROW + STEP / 4 + b % P::BLOCKS;
    *(f32*)to = stored[b], to[P::BLOCKS] = sums[b];
  }
}

// A task has one row.
template <class P, i64 DEPTH, class Read> INLINE void pack_rows(i64 begin, i64 end, Read read, i32* words) {
  constexpr i64 STEPS = (DEPTH + STEP - 1) / STEP, BLOCKS = STEPS * P::BLOCKS;
  for (i64 row = begin; row < end; ++row) {
    i32* to = words + row * STEPS * P::ROW;
    if constexpr (P::DOT == SCALED) {
      for (i64 first = 0; first < BLOCKS; first += W) round_blocks<P, DEPTH>(read, row, first, least(W, BLOCKS - first), to);
    } else {
#pragma GCC unroll 2
      for (i64 v = 0; v < STEPS * STEP / W; ++v) {
        const vf32 x = padded<DEPTH>(read, row, v);
        if constexpr (P::DOT == HALVES) store((u16*)to + v * W, to_bf16(x));
        else store((f32*)to + v * W, x);
      }
    }
  }
}

// Rounds a block of each column to codes, in place, and gives their scales.
template <class P, int SLOPE, int CURVE, int... SPANS> static __attribute__((noinline)) vf32 round_block(vf32* x) {
  constexpr int spans[] = {SPANS...}, WIDEST = spans[sizeof...(SPANS) - 1];
  auto code = [](vf32 t) __attribute__((always_inline)) {
    if constexpr (CURVE) t = limit(t, -WIDEST, WIDEST), t *= SLOPE / 1024.0f - CURVE / 1024.0f * op_abs(t);
    return limit(op_round(t), -P::HALF, P::HALF - 1);
  };
  vf32 low = x[0], high = x[0], odd = {}, ratio = splat(-1.0f / spans[0]);
  for (int k = 0; k < P::BLOCK; ++k) low = smaller(x[k], low), high = larger(x[k], high), odd += x[k] - x[k];
  const vf32 largest = op_where(high > -low, high, low);
  if constexpr (sizeof...(SPANS) > 1) {
    const vf32 unit = inverse_of(largest, largest);
    vf32 along[sizeof...(SPANS)] = {}, square[sizeof...(SPANS)] = {}, best = {};
    for (int k = 0; k < P::BLOCK; ++k) {
      const vf32 share = x[k] * unit, part = op_round(share * PARTS), weight = op_round(op_abs(share) * WEIGHTS) + 1;
      UNROLLED(s, sizeof...(SPANS)) {
        const vf32 level = P::level(code(share * f32(-spans[s])));
        along[s] = fused(weight * level, part, along[s]), square[s] = fused(weight * level, level, square[s]);
      }
    }
    UNROLLED(s, sizeof...(SPANS)) {
      const vf32 fit = along[s] / square[s], gain = fit * along[s];
      ratio = gain > best ? fit / PARTS : ratio, best = larger(gain, best);
    }
  }
  const vf32 scale = from_bf16(to_bf16(largest * ratio + odd)), inverse = inverse_of(scale, largest);
  for (int k = 0; k < P::BLOCK; ++k) x[k] = code(x[k] * inverse);
  return scale;
}

// A task has one panel. `read` takes a column and gives vectors along the depth if TURNED, and else the reverse.
// `extra(j, step, v)` gives the j-th word after the numbers, for vector v of the columns.
template <class P, i64 DEPTH, i64 SIZE, bool TURNED, int... ROUNDING_OF, class Read, class Extra>
INLINE void pack_columns(i64 begin, i64 end, Read read, Extra extra, i32* words) {
  constexpr i64 STEPS = (DEPTH + STEP - 1) / STEP;
  vi32 sum;
  for (i64 first = begin * COLUMNS; first < end * COLUMNS; first += W)
    for (i64 step = 0; step < STEPS; ++step) {
      i32* to = words + (first / COLUMNS * STEPS + step) * P::COLUMN * COLUMNS + first % COLUMNS;
      const i64 own = least(first, SIZE - 1) / W;
      vf32 x[STEP];
      if constexpr (TURNED) {
        for (i64 k = 0; k < STEP; k += W) {
          EACH_LANE(l) x[k + l] = padded<DEPTH>(read, least(first + l, SIZE - 1), (step * STEP + k) / W);
          load_tile(x + k, (const f32*)(x + k), W, W, W);
        }
      } else {
        for (i64 k = 0; k < STEP; ++k) x[k] = step * STEP + k < DEPTH ? read(step * STEP + k, own) : vf32{};
      }
      if constexpr (P::DOT == SCALED) {
        vu32 scales[P::COLUMN - P::CODES] = {};
        for (int b = 0; b < P::BLOCKS; ++b) scales[b / 2] |= vu32(round_block<P, ROUNDING_OF...>(x + b * P::BLOCK)) >> (b % 2 ? 0 : 16);
        for (int j = P::CODES; j < P::COLUMN; ++j) store(to + j * COLUMNS, vi32(scales[j - P::CODES]));
      } else if constexpr (P::DOT == WHOLE) {
        if (!step) sum = vi32{};
        for (int k = 0; k < STEP; ++k) sum += convert(x[k], vi32);
        store(to + P::CODES * COLUMNS, sum * P::ZERO);
      } else {
        for (int j = P::CODES; j < P::COLUMN; ++j) store(to + j * COLUMNS, vi32(extra(j - P::CODES, step, own)));
      }
      for (int k = 0; k < STEP && P::DOT == FLOAT16; ++k) store((u16*)to + k * COLUMNS - first % COLUMNS, to_f16(x[k]));
      for (int j = 0; j < P::CODES && P::DOT != FLOAT16; ++j) {
        vi32 word = {};
        UNROLLED(e, P::EACH) {
          const vf32 number = x[j * P::EACH + e];
          const vi32 code = P::DOT == HALVES ? convert(to_bf16(number), vi32) : convert(number, vi32);
          word |= ((code + (P::DOT == SCALED ? P::HALF : 0)) & (2 * P::HALF - 1)) << P::shift(e);
        }
        store(to + j * COLUMNS, word);
      }
    }
}
