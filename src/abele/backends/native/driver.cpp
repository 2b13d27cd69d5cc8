// Runs a table of kernels, over and over, on a team of threads. It is the same for every program.

#include <omp.h>
#include <sched.h>
#include <stdint.h>

#include <atomic>
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

typedef void (*Kernel)(char* const* buffers, int64_t begin, int64_t end);

// A step with no kernel is a check: the run stops there if the int32 that its argument points at is not zero.
struct Step { Kernel kernel; int64_t tasks, parallel, wait_first, first_argument, arguments; };

// In run i an argument points at `bases[block] + i * strides[block] + offset`.
struct Argument { int64_t block, offset; };

enum { MOST_ARGUMENTS = 256, SPINS = 8000 };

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

// Denormal numbers count as zero while this lives: arithmetic on them can be a hundred times slower.
struct FlushDenormals {
#ifdef __x86_64__
  unsigned saved = __builtin_ia32_stmxcsr();
  FlushDenormals() { __builtin_ia32_ldmxcsr(saved | 0x8040); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved); }
#endif
};

// Runs `steps[0 .. count)` for each run in `[first, last)`. Returns the check that failed, or -1.
// With `seconds`, adds to it the time of each step.
extern "C" int64_t run_steps(const Step* steps, int64_t count, const Argument* arguments, char* const* bases,
                             const int64_t* strides, int64_t first, int64_t last, int64_t threads, double* seconds) {
  Barrier barrier;
  int64_t failed = -1;
  auto work = [&](int64_t thread, int64_t team) {
    [[maybe_unused]] FlushDenormals flushing;
    uint32_t goal = 0;
    char* buffers[MOST_ARGUMENTS];
    for (int64_t run = first; run < last; ++run) {
      for (int64_t s = 0; s < count; ++s) {
        const Step& step = steps[s];
        if (team > 1 && (step.wait_first || (s == 0 && run > first))) barrier.wait(goal += team);
        double start = seconds ? omp_get_wtime() : 0;
        if (thread == 0 || step.parallel || !step.kernel) {
          for (int64_t a = 0; a < step.arguments; ++a) {
            const Argument& argument = arguments[step.first_argument + a];
            buffers[a] = bases[argument.block] + run * strides[argument.block] + argument.offset;
          }
          if (!step.kernel && *(int32_t*)buffers[0]) {
            if (thread == 0) failed = s;
            return;
          }
          int64_t shares = step.parallel ? team : 1;
          if (step.kernel) step.kernel(buffers, step.tasks * thread / shares, step.tasks * (thread + 1) / shares);
        }
        if (seconds && team > 1) barrier.wait(goal += team);
        if (seconds && thread == 0) seconds[s] += omp_get_wtime() - start;
      }
    }
  };
  if (threads == 1) work(0, 1);
  else {
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num(), omp_get_num_threads());
  }
  return failed;
}
