// Stress test of the thread pool, which .ci/sanitize runs under ThreadSanitizer. The chunks write
// non-atomic memory, so missing synchronization is reported as a data race.
#include <cstdio>
#include <vector>

#include "pool.h"

struct Counters {
  std::vector<int> call_counts;
  std::vector<long> calls_by_thread;
};

int main() {
  std::atomic<int> error_count{0};
  auto submit_jobs = [&](int seed) {
    pool::Pool& pool = pool::get_instance();
    for (int job = 0; job < 4000; job++) {
      int chunk_count = 1 + (job * 7 + seed) % 40, thread_count = 1 + job % 5;
      Counters counters{std::vector<int>(chunk_count), std::vector<long>(thread_count)};
      auto work = [](void* context, ptrdiff_t chunk, int thread_index) {
        Counters& counters = *static_cast<Counters*>(context);
        counters.call_counts.at(chunk)++;
        counters.calls_by_thread.at(thread_index)++;
        if (chunk % 8 == 0) std::this_thread::yield();  // lets workers run on few cores
        // A slow worker.
        if (chunk == 39 && thread_index) std::this_thread::sleep_for(20 * pool::SPIN_DURATION);
      };
      pool.begin_step();
      pool.run(work, &counters, chunk_count, thread_count, job % 2);
      pool.end_step();
      for (int call_count : counters.call_counts) error_count += call_count != 1;
      if (job % 50 == 0) std::this_thread::sleep_for(4 * pool::SPIN_DURATION);  // the workers block
      if (job % 500 == seed) {
        pool.before_fork();
        pool.after_fork(false);
      }
    }
  };
  std::thread second(submit_jobs, 1), third(submit_jobs, 2);
  submit_jobs(0);
  second.join();
  third.join();
  std::printf("pool: %d chunks were missed or repeated\n", error_count.load());
  return error_count != 0;
}
