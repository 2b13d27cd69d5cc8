// Runs a table of kernels, over and over, on a team of threads. It is the same for every program.

#include <omp.h>
#include <sched.h>
#include <stdint.h>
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

// Each thread's share of the tasks is cut into `parts`; with 0, the first thread does them all.
// A step with no kernel is a check: the run stops there if the int32 that its argument points at is not zero.
struct Step { Kernel kernel; int64_t tasks, parts, wait_first, first_argument, arguments; };

// In run i an argument points at `bases[block] + i * strides[block] + offset`.
struct Argument { int64_t block, offset; };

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

// When a run began, had its first pointers, was finished by the first thread, and was finished by all.
struct Moments { double input, input_complete, output, output_complete; };

// Runs `steps[0 .. count)` for each run in `[first, last)`. Returns the check that failed, or -1.
// With `seconds`, adds to it the time of each step. With `moments`, fills in those of each run.
extern "C" int64_t run_steps(const Step* steps, int64_t count, const Argument* arguments, char* const* bases,
                             const int64_t* strides, int64_t first, int64_t last, int64_t threads, double* seconds,
                             Moments* moments) {
  if (moments) moments[first].input = now();
  Barrier barrier;
  int64_t failed = -1;
  const int64_t row = count + 8;  // A cache line lies between the threads' counters.
  std::unique_ptr<std::atomic<int64_t>[]> claimed(threads > 1 ? new std::atomic<int64_t>[threads * row]() : nullptr);
  int64_t most_arguments = 0;
  for (int64_t s = 0; s < count; ++s) most_arguments = std::max(most_arguments, steps[s].arguments);
  const int64_t pitch = most_arguments + 16;  // Cache lines lie between the threads' pointers too.
  std::unique_ptr<char*[]> pointers(new char*[threads * pitch + 16]);
  auto work = [&](int64_t thread, int64_t team) {
    uint32_t goal = 0;
    char** const buffers = &pointers[thread * pitch + 16];
    const bool timing = moments && thread == 0;
    for (int64_t run = first; run < last; ++run) {
      if (run > first) {
        if (team > 1) barrier.wait(goal += team);
        if (timing) moments[run].input = moments[run - 1].output_complete = now();
      }
      for (int64_t s = 0; s < count; ++s) {
        const Step& step = steps[s];
        if (team > 1 && step.wait_first) barrier.wait(goal += team);
        double start = seconds ? now() : 0;
        if (thread == 0 || step.parts || !step.kernel) {
          for (int64_t a = 0; a < step.arguments; ++a) {
            const Argument& argument = arguments[step.first_argument + a];
            buffers[a] = bases[argument.block] + run * strides[argument.block] + argument.offset;
          }
          if (timing && s == 0) moments[run].input_complete = now();
          if (!step.kernel && *(int32_t*)buffers[0]) {
            if (thread == 0) failed = s;
            return;
          }
          auto do_part = [&](int64_t part, int64_t parts) {
            step.kernel(buffers, step.tasks * part / parts, step.tasks * (part + 1) / parts);
          };
          if (step.parts > 1 && team > 1) {
            // Each thread starts on its own parts, then helps the others, whose cores may be slower.
            const int64_t base = (run - first) * step.parts;
            for (int64_t other = 0; other < team && other < MOST_HELPED; ++other) {
              const int64_t owner = (thread + other) % team;
              auto& counter = claimed[owner * row + s];
              for (int64_t next = counter; next < base + step.parts;)
                if (counter.compare_exchange_weak(next, next + 1))
                  do_part(owner * step.parts + next - base, team * step.parts), ++next;
            }
          } else if (step.kernel) do_part(thread, step.parts ? team : 1);
        }
        if (seconds && team > 1) barrier.wait(goal += team);
        if (seconds && thread == 0) seconds[s] += now() - start;
      }
      if (timing) moments[run].output = now();
    }
  };
  if (threads == 1) work(0, 1);
  else {
    const unsigned callers = float_mode();
#pragma omp parallel num_threads(threads)
    {
      const unsigned own = float_mode();
      set_float_mode(callers);  // A result must not depend on which thread computes it.
      work(omp_get_thread_num(), omp_get_num_threads());
      set_float_mode(own);
    }
  }
  if (moments) moments[last - 1].output_complete = now();
  return failed;
}
