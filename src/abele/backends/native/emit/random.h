// The parts of drawing random numbers that go one step after another. Each is a single task.

// The first COUNT states of the Mersenne Twister, a multiple of W. The 624 that the seed gives are not for use.
template <i64 COUNT, class Read> INLINE void twister_states(i64, i64, Read seed, i32* result) {
  u32* const states = (u32*)result;
  u32 state = states[0] = seed();
  for (u32 i = 1; i < 624; ++i) states[i] = state = 1812433253u * (state ^ state >> 30) + i;
  for (u32* old = states; old + 624 < states + COUNT; old += W) {
    const vu32 joined = (load(old) & 0x80000000u) | (load(old + 1) & 0x7FFFFFFFu);
    store(old + 624, load(old + 397) ^ joined >> 1 ^ (-(joined & 1) & 0x9908B0DFu));
  }
}

// The shuffle of Fisher and Yates.
template <i64 COUNT, class Read> INLINE void shuffled(i64, i64, Read word, i32* result) {
  for (i64 i = 0; i < COUNT; ++i) result[i] = i;
  for (i64 i = 0; i < COUNT - 1; ++i) {
    const i64 other = i + u32(word(i)) % u32(COUNT - i);
    const i32 moved = result[other];
    result[other] = result[i], result[i] = moved;
  }
}
