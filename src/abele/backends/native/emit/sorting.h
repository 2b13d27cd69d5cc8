// Finds the positions of the COUNT least integer keys in each row. The tasks share the rows evenly.

#include <algorithm>

template <class Key> struct Entry {
  Key key;
  i32 position;
  bool operator<(const Entry& other) const { return key < other.key; }
};

// Keeps equal keys in order. Returns `entries` or `spare`, whichever holds the result.
template <class Key> static Entry<Key>* sort_stably(Entry<Key>* entries, Entry<Key>* spare, i64 length) {
  if (length <= 8 * i64(sizeof(Key))) {
    for (i64 next = 1; next < length; ++next) {
      const Entry<Key> entry = entries[next];
      i64 at = next;
      for (; at && entry < entries[at - 1]; --at) entries[at] = entries[at - 1];
      entries[at] = entry;
    }
    return entries;
  }
  // A radix sort, which passes over the bytes in which all keys agree.
  Key differing = 0;
  for (i64 i = 0; i < length; ++i) differing |= entries[i].key ^ entries[0].key;
  for (int shift = 0; shift < 8 * int(sizeof(Key)); shift += 8) {
    if (!u8(differing >> shift)) continue;
    const u8 sign = shift + 8 == 8 * sizeof(Key) ? 0x80 : 0;
    u32 starts[256] = {}, total = 0;
    for (i64 i = 0; i < length; ++i) ++starts[u8(entries[i].key >> shift) ^ sign];
    for (u32& start : starts) total += start, start = total - start;
    for (i64 i = 0; i < length; ++i) spare[starts[u8(entries[i].key >> shift) ^ sign]++] = entries[i];
    std::swap(entries, spare);
  }
  return entries;
}

template <class Key> static void select_least(Entry<Key>* entries, i64 length, i64 count, bool in_order) {
  if (count * 64 <= length) return std::partial_sort(entries, entries + count, entries + length);
  std::nth_element(entries, entries + count - 1, entries + length);
  if (in_order) std::sort(entries, entries + count - 1);
}

// All but the first take the steps of torch's `sort` and `topk`, so that equal keys come out in the same order.
enum Ordering { STABLE, UNSTABLE, LEAST_IN_ORDER, LEAST };

// Each task has room for a row of entries, or for two if the sort is stable.
template <int HOW, i64 ROWS, i64 LENGTH, i64 COUNT, i64 TASKS, class Read>
INLINE void rank_rows(i64 begin, i64 end, Read read, i32* positions, i64* room) {
  typedef decltype(read(0, 0)[0] + 0) Key;
  Entry<Key>* const entries = (Entry<Key>*)room + begin * LENGTH * (HOW == STABLE ? 2 : 1);
  for (i64 row = ROWS * begin / TASKS; row < ROWS * end / TASKS; ++row) {
    for (i64 first = 0; first < LENGTH; first += W) {
      Key keys[W];
      store(keys, read(row, first / W));
      for (i64 l = 0; l < least(W, LENGTH - first); ++l) entries[first + l] = {keys[l], i32(first + l)};
    }
    const Entry<Key>* ranked = entries;
    if constexpr (HOW == STABLE) ranked = sort_stably(entries, entries + LENGTH, LENGTH);
    else if constexpr (HOW == UNSTABLE) std::sort(entries, entries + LENGTH);
    else select_least(entries, LENGTH, COUNT, HOW == LEAST_IN_ORDER);
    for (i64 i = 0; i < COUNT; ++i) positions[row * COUNT + i] = ranked[i].position;
  }
}
