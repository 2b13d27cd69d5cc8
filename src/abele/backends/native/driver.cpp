// Follows a table of kernels, jumps and stops, on a team of threads. It is the same for every program.

#include <omp.h>
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#include <algorithm>
#include <atomic>
#include <memory>
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

typedef void (*Kernel)(char* const* buffers, int64_t begin, int64_t end);

enum { SPINS = 8000, MOST_HELPED = 4 };

// Steps take microseconds, so a waiting thread spins. It soon sleeps, in case the others are waiting for its core.
struct alignas(64) Barrier {
  std::atomic<uint32_t> arrivals{0}, sleepers{0};

  void wait(uint32_t goal) {
    if (++arrivals == goal) {
      if (sleepers) wake();
      return;
    }
    uint32_t seen;
    for (int64_t spins = 0; int32_t((seen = arrivals) - goal) < 0; ++spins) {
      if (spins > SPINS) ++sleepers, sleep(seen), --sleepers;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  }

#ifdef __linux__
  void sleep(uint32_t seen) { syscall(SYS_futex, &arrivals, FUTEX_WAIT_PRIVATE, seen, 0, 0, 0); }
  void wake() { syscall(SYS_futex, &arrivals, FUTEX_WAKE_PRIVATE, INT32_MAX, 0, 0, 0); }
#else
  void sleep(uint32_t) { sched_yield(); }
  void wake() {}
#endif
};

// A thread's floating-point settings, which `torch.set_flush_denormal` changes for the caller alone.
#ifdef __x86_64__
static unsigned float_mode() { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
#else
static unsigned float_mode() { return 0; }
static void set_float_mode(unsigned) {}
#endif

// The clock of Python's `time.perf_counter`.
static double now() {
  timespec time;
#ifdef __APPLE__
  clock_gettime(CLOCK_UPTIME_RAW, &time);
#else
  clock_gettime(CLOCK_MONOTONIC, &time);
#endif
  return (time.tv_sec * 1000000000ll + time.tv_nsec) / 1e9;
}

// The operations of a row, in the order of `Op` in assembler.py. `r` is the registers, which hold counts and addresses.
enum Op {
  KERNEL,  // Call `a` on `b` tasks, with the `e` arguments from `d` on. Each thread's share is cut into `c` parts;
           // with 0, the first thread does them all.
  CHECK,   // Stop if the int32 at r[a] + b is not zero.
  STOP,    // Go back to Python, which may resume at the next row.
  ADD,     // r[a] = r[b] + c
  POINT,   // r[a] = r[b] + r[c] / e * r[b + 1] + d
  LOAD,    // r[a] = the number of `c` bytes, 1 or 8, at r[b] + d
  STORE,   // The int64 at r[a] + d = r[b]
  COPY,    // Copy `e` bytes to r[a] + b from r[c] + d, or zero them if `c` is negative.
  BELOW,   // Go to row `c` if r[a] < r[b].
  CALL,    // Go to row `c`, with the way back in r[a].
  RETURN,  // Go to row r[a].
  CLOCK,   // The double at r[a] + b = the time. With `c`, add the time since the double that follows it.
  PAUSE,   // Stop if Python has waited long, so that Ctrl-C is noticed; but only if r[a] & b is 0.
  LEAVE,   // Send the other threads away, until a kernel is shared again.
};

struct Row { int64_t op, wait_first, a, b, c, d, e; };
struct Argument { int64_t base, offset; };
struct Event { double row, start, end; };

struct Machine {
  const Row* rows;
  const Argument* arguments;
  int64_t* registers;
  int64_t register_count, most_arguments, threads;
  double patience;
  // If there is room for events, each kernel adds one, and the run stops when there is no more.
  Event* events;
  int64_t event_room, event_count;
  // The row to start at, and then the one that it stopped at.
  int64_t at;
};

enum Exit { STOPPED, WANTS_TEAM, WANTS_NO_TEAM };

struct alignas(64) Counter { std::atomic<int64_t> next{0}; };

struct Team {
  Barrier barrier;
  Counter* claimed;
  double deadline;
  std::atomic<int64_t> last_pause{0};
};

// Every thread follows the rows by itself, with registers of its own, and all leave at the same one.
static Exit follow(Machine& m, Team& team, int64_t* r, char** buffers, int64_t thread, int64_t size, bool alone) {
  uint32_t goal = 0;
  int64_t claims = 0, pauses = 0, events = m.event_count, at = m.at;
  bool busy = false;  // Whether memory has been used since the threads last met.
  auto meet = [&] {
    if (size > 1) team.barrier.wait(goal += size);
    busy = false;
  };
  auto leave = [&](Exit exit) {
    if (size > 1) meet();  // All have read where to start.
    if (thread == 0) m.at = at, m.event_count = events;
    return exit;
  };
  for (;; ++at) {
    const Row& row = m.rows[at];
    if (row.wait_first && busy) meet();
    switch (row.op) {
      case KERNEL: {
        if (row.c && alone && m.threads > 1) return leave(WANTS_TEAM);
        const double start = m.event_room ? now() : 0;
        busy = true;
        if (thread == 0 || row.c) {
          for (int64_t i = 0; i < row.e; ++i) {
            const Argument& argument = m.arguments[row.d + i];
            buffers[i] = (char*)(r[argument.base] + argument.offset);
          }
          auto do_part = [&](int64_t part, int64_t parts) {
            Kernel(row.a)(buffers, row.b * part / parts, row.b * (part + 1) / parts);
          };
          if (size == 1 || !row.c) Kernel(row.a)(buffers, 0, row.b);
          else if (row.c == 1) do_part(thread, size);
          else {
            // Each thread starts on its own parts, then helps the others, whose cores may be slower. Nobody goes on to
            // a later kernel's parts before a counter has passed all of this one's.
            for (int64_t other = 0; other < size && other < MOST_HELPED; ++other) {
              const int64_t owner = (thread + other) % size;
              auto& counter = team.claimed[owner].next;
              for (int64_t next = counter; next < claims + row.c;)
                if (counter.compare_exchange_weak(next, next + 1))
                  do_part(owner * row.c + next - claims, size * row.c), ++next;
            }
            claims += row.c;
          }
        }
        if (m.event_room) {
          meet();
          if (thread == 0) m.events[events] = {double(at), start, now()};
          if (++events == m.event_room) return leave(STOPPED);
        }
        break;
      }
      case CHECK:
        if (*(int32_t*)(r[row.a] + row.b)) return leave(STOPPED);
        busy = true;
        break;
      case STOP: return leave(STOPPED);
      case ADD: r[row.a] = r[row.b] + row.c; break;
      case POINT: r[row.a] = r[row.b] + r[row.c] / row.e * r[row.b + 1] + row.d; break;
      case LOAD:
        r[row.a] = row.c == 8 ? *(int64_t*)(r[row.b] + row.d) : *(uint8_t*)(r[row.b] + row.d);
        busy |= row.wait_first;
        break;
      case STORE:
        if (thread == 0) *(int64_t*)(r[row.a] + row.d) = r[row.b];
        busy = true;
        break;
      case COPY:
        if (thread == 0 && row.c < 0) memset((char*)r[row.a] + row.b, 0, row.e);
        else if (thread == 0) memcpy((char*)r[row.a] + row.b, (char*)r[row.c] + row.d, row.e);
        busy = true;
        break;
      case BELOW: if (r[row.a] < r[row.b]) at = row.c - 1; break;
      case CALL: r[row.a] = at + 1, at = row.c - 1; break;
      case RETURN: at = r[row.a] - 1; break;
      case CLOCK:
        if (thread == 0) {
          double* time = (double*)(r[row.a] + row.b);
          time[0] = row.c ? time[0] + now() - time[1] : now();
        }
        break;
      case PAUSE:
        if (r[row.a] & row.b) break;
        ++pauses;
        if (thread == 0 && now() > team.deadline) team.last_pause = pauses;
        meet();
        if (team.last_pause == pauses) return leave(STOPPED);
        break;
      case LEAVE: if (!alone) return leave(WANTS_NO_TEAM); break;
    }
  }
}

// Runs from row `m->at` until one stops it. One thread starts, and a team joins it at the first kernel that is shared.
extern "C" void drive(Machine* m) {
  const double deadline = now() + m->patience;
  const int64_t pitch = m->register_count + m->most_arguments + 16;  // Cache lines lie between the threads' own.
  std::unique_ptr<int64_t[]> own(new int64_t[m->threads * pitch]);
  auto buffers = [&](int64_t thread) { return (char**)&own[thread * pitch + m->register_count]; };
  for (;;) {
    Team one{{}, nullptr, deadline};
    if (follow(*m, one, m->registers, buffers(0), 0, 1, true) == STOPPED) return;
    std::unique_ptr<Counter[]> claimed(new Counter[m->threads]);
    Team team{{}, claimed.get(), deadline};
    const unsigned callers = float_mode();
    Exit exit;
#pragma omp parallel num_threads(m->threads)
    {
      const int64_t thread = omp_get_thread_num();
      int64_t* r = &own[thread * pitch];
      std::copy_n(m->registers, m->register_count, r);
      const unsigned before = float_mode();
      set_float_mode(callers);  // A result must not depend on which thread computes it.
      const Exit reached = follow(*m, team, r, buffers(thread), thread, omp_get_num_threads(), false);
      set_float_mode(before);
      if (thread == 0) exit = reached;
    }
    std::copy_n(own.get(), m->register_count, m->registers);
    if (exit == STOPPED) return;
  }
}
