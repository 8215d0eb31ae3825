// A small thread pool for jobs that last microseconds.
//
// The caller is thread 0 of every job and never waits for a worker to wake: it runs the remaining
// chunks itself, and cancels the requests that no worker accepted. That keeps a step fast while
// BLAS threads still spin on the other cores, where OpenMP's barrier stalls.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <ctime>
#include <exception>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#ifndef _WIN32
#include <pthread.h>
#include <sched.h>
#endif
#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#endif

namespace pool {

constexpr int MAX_THREADS = 256;
constexpr std::chrono::microseconds SPIN_DURATION{50};

using Clock = std::chrono::steady_clock;
using Work = void (*)(void* context, ptrdiff_t chunk, int thread_index);

inline double get_time() {
  return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
}

// The latest sequence of closely spaced jobs from one thread.
struct Burst {
  double start_time, end_time;
  bool is_reversed;  // the chunk order of the last job
};
inline Burst& get_thread_burst() {
  static thread_local Burst burst{};
  return burst;
}

// Spins until `done()` or for `timeout`, and returns `done()`.
template <class Done> bool spin_until(Done done, Clock::duration timeout = SPIN_DURATION) {
  if (done()) return true;
  for (auto deadline = Clock::now() + timeout; Clock::now() < deadline;)
    for (int i = 0; i < 16; i++) {
      if (done()) return true;
#if defined(__x86_64__) || defined(_M_X64)
      _mm_pause();
#else
      asm volatile("isb");
#endif
    }
  return false;
}

class Pool {
 public:
  std::atomic<int> max_threads{1};

  // Calls work(context, chunk, thread_index) for every chunk, on up to `requested_count` threads.
  void run(Work work, void* context, ptrdiff_t chunk_count, int requested_count, bool is_reversed) {
    if (requested_count < 2 || is_in_use.exchange(true, std::memory_order_acquire)) {
      for (ptrdiff_t i = 0; i < chunk_count; i++)
        work(context, is_reversed ? chunk_count - 1 - i : i, 0);
      return;
    }
    int thread_count = start_workers(requested_count);
    exclude_current_cpu();
    Job job{work, context, chunk_count, thread_count, is_reversed};
    for (int i = 0; i < thread_count; i++) workers[i].prepare(job);
    for (int i = 1; i < thread_count; i++) workers[i].signal(REQUESTED);
    run_chunks(0);
    for (int i = 1; i < thread_count; i++) cancel_or_wait(workers[i]);
    is_in_use.store(false, std::memory_order_release);
  }

  // Sets the workers' CPUs, in case OpenMP has pinned the main thread. Call it before any job.
  void set_affinity(const std::vector<int>& cpus) { process_cpus = cpus; }

  // A fork waits for every step between these calls, so a child never sees half of one.
  void begin_step() { active_step_count++; }
  void end_step() { active_step_count--; }

  // Incremented in the child after a fork.
  long generation = 1;

  // Threads do not survive a fork, so they are stopped first, and restart when next needed.
  void before_fork() {
    while (active_step_count > 0 || is_in_use.exchange(true))
      std::this_thread::sleep_for(SPIN_DURATION);
    for (; started_count > 1; started_count--) workers[started_count - 1].stop();
  }
  void after_fork(bool in_child) {
    if (in_child) active_step_count = 0, generation++;
    is_in_use = false;
  }

 private:
  enum State { IDLE, ASLEEP, REQUESTED, WORKING, STOPPING };

  struct Job {
    Work work;
    void* context;
    ptrdiff_t chunk_count;
    int thread_count;
    bool is_reversed;
  };

  struct alignas(128) Worker {
    // One cache line, as moving one between cores can take as long as a small job.
    std::atomic<State> state{IDLE};
    std::atomic<bool> has_started{false};
    std::atomic<ptrdiff_t> claimed_count{0};  // the number of claimed chunks in its range
    Job job;

    std::mutex mutex;
    std::condition_variable condition;
    std::thread thread;

    void prepare(const Job& next) {
      job = next;
      has_started.store(false, std::memory_order_relaxed);
      claimed_count.store(0, std::memory_order_relaxed);
    }

    bool try_transition(State from, State to) { return state.compare_exchange_strong(from, to); }

    void signal(State next) {
      if (state.exchange(next) != ASLEEP) return;
      { std::lock_guard<std::mutex> lock(mutex); }
      condition.notify_one();
    }
    void stop() {
      signal(STOPPING);
      thread.join();
      state = IDLE;
    }

    // Blocks until there is a job, or returns false if the thread must stop.
    bool wait_for_job() {
      while (state != STOPPING) {
        if (spin_until([&] { return state != IDLE; })) {
          if (try_transition(REQUESTED, WORKING)) return true;
        } else {
          std::unique_lock<std::mutex> lock(mutex);
          try_transition(IDLE, ASLEEP);
          // Not wait(): built with GCC 12, that needs a newer libstdc++ than conda's.
          while (state == ASLEEP) condition.wait_for(lock, std::chrono::hours(24));
        }
      }
      return false;
    }
  };

  // Cancels the request, or waits for the worker's last chunk. If the worker is preempted meanwhile,
  // it is moved to the caller's CPU.
  void cancel_or_wait(Worker& worker) {
    if (worker.state == REQUESTED && worker.try_transition(REQUESTED, IDLE)) return;
    auto is_finished = [&] { return worker.state != WORKING; };
    if (spin_until(is_finished)) return;
    for (long long before = -1, now; (now = get_cpu_time(worker)) > before; before = now)
      if (spin_until(is_finished)) return;
    migrate_to_current_cpu(worker);
    while (!is_finished()) std::this_thread::yield();
    exclude_current_cpu();
  }

  // In nanoseconds, or 0 on a platform where `migrate_to_current_cpu` does nothing.
  static long long get_cpu_time([[maybe_unused]] Worker& worker) {
    timespec time{};
#ifdef __linux__
    clockid_t clock;
    if (pthread_getcpuclockid(worker.thread.native_handle(), &clock) == 0)
      clock_gettime(clock, &time);
#endif
    return time.tv_sec * 1000000000LL + time.tv_nsec;
  }

  void migrate_to_current_cpu([[maybe_unused]] Worker& worker) {
#ifdef __linux__
    cpu_set_t current_cpu{};
    CPU_SET(sched_getcpu(), &current_cpu);
    pthread_setaffinity_np(worker.thread.native_handle(), sizeof current_cpu, &current_cpu);
    excluded_cpu = -1;
#endif
  }

  // Returns the number of threads, which is lower than requested if thread creation fails.
  int start_workers(int requested_count) {
    try {
      for (; started_count < requested_count; started_count++, excluded_cpu = -1)
        workers[started_count].thread = std::thread([this, thread_index = started_count] {
          for (Worker& self = workers[thread_index]; self.wait_for_job(); self.state = IDLE)
            run_chunks(thread_index);
        });
    } catch (const std::exception&) {
      return started_count;
    }
    return requested_count;
  }

  // When every core looks busy, Linux wakes a thread on the core of the thread that woke it, where
  // the two cannot run in parallel.
  void exclude_current_cpu() {
#ifdef __linux__
    int cpu = sched_getcpu();
    if (cpu == excluded_cpu) return;
    excluded_cpu = cpu;
    cpu_set_t others;
    if (sched_getaffinity(0, sizeof others, &others) != 0) return;
    for (int allowed : process_cpus) CPU_SET(allowed, &others);
    if (CPU_COUNT(&others) > 1) CPU_CLR(cpu, &others);
    for (int i = 1; i < started_count; i++)
      pthread_setaffinity_np(workers[i].thread.native_handle(), sizeof others, &others);
#endif
  }

  // Each thread has its own range of chunks, which stays in its cache from step to step. It then
  // steals chunks from the other ranges, but leaves the last chunk to an owner that has started.
  void run_chunks(int thread_index) {
    const Job job = workers[thread_index].job;
    for (int offset = 0; offset < job.thread_count; offset++) {
      int owner_index = (thread_index + offset) % job.thread_count;
      ptrdiff_t first = job.chunk_count * owner_index / job.thread_count;
      ptrdiff_t count = job.chunk_count * (owner_index + 1) / job.thread_count - first;
      Worker& owner = workers[owner_index];
      if (offset == 0) owner.has_started.store(true, std::memory_order_relaxed);
      ptrdiff_t stop = count - (offset > 0 && owner.has_started.load(std::memory_order_relaxed));
      ptrdiff_t i;
      while (owner.claimed_count.load(std::memory_order_relaxed) < stop &&
             (i = owner.claimed_count.fetch_add(1, std::memory_order_relaxed)) < count)
        job.work(job.context, first + (job.is_reversed ? count - 1 - i : i), thread_index);
    }
  }

  std::atomic<int> active_step_count{0};
  std::atomic<bool> is_in_use{false};  // by one job at a time; other callers run serially
  int started_count = 1;
  int excluded_cpu = -1;
  std::vector<int> process_cpus;
  Worker workers[MAX_THREADS];
};

// The process's pool. It is never destroyed, as workers may outlive main().
inline Pool& get_instance() {
  static Pool& pool = *[] {
#ifndef _WIN32
    pthread_atfork([] { get_instance().before_fork(); }, [] { get_instance().after_fork(false); },
                   [] { get_instance().after_fork(true); });
#endif
    // Not `new Pool`, whose aligned form macOS has only from 10.13.
    alignas(Pool) static char memory[sizeof(Pool)];
    return new (memory) Pool;
  }();
  return pool;
}

}  // namespace pool
