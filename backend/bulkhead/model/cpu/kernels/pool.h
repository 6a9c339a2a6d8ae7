// A parallel for-loop that waits for tasks, not for threads. Under OpenMP's barriers, one busy process beside the
// engine makes every thread wait for whichever lost its core; here the others take over its share.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "simd.h"

class Pool {
 public:
  // The threads are never joined: a pool lives as long as its process.
  explicit Pool(int threads) : shares_(threads) {
    for (int thread = 1; thread < threads; thread++) std::thread([this, thread] { serve(thread); }).detach();
  }

  int threads() const { return int(shares_.size()); }

  // Calls task(0) .. task(count - 1). Each thread starts on a contiguous share, which keeps its reads sequential.
  template <class Task>
  void run(int count, Task task) {
    if (count <= 1) return count ? task(0) : void();
    task_ = &task;
    call_ = [](void* task, int index) { (*static_cast<Task*>(task))(index); };
    unfinished_ = count;
    for (uint64_t thread = 0, all = threads(); thread < all; thread++) {
      shares_[thread].range = (count * thread / all) << 32 | count * (thread + 1) / all;
    }
    round_++;
    started_.notify();
    work(0);
    finished_.wait([this] { return unfinished_ == 0; });
    if (failed_.exchange(false)) throw std::bad_alloc();
  }

 private:
  // Spins across the short gaps inside a step, then sleeps and frees the core.
  class Signal {
   public:
    template <class Ready>
    void wait(Ready ready) {
      auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
      for (int spins = 1; !ready(); spins++) {
#if defined(__x86_64__)
        _mm_pause();
#endif
        if (spins % 32 || std::chrono::steady_clock::now() < until) continue;
        std::unique_lock lock(mutex_);
        sleepers_++;
        woken_.wait(lock, ready);
        sleepers_--;
      }
    }

    void notify() {
      if (sleepers_ == 0) return;
      { std::lock_guard lock(mutex_); }
      woken_.notify_all();
    }

   private:
    std::mutex mutex_;
    std::condition_variable woken_;
    std::atomic<int> sleepers_{0};
  };

  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};  // the next index, then the end
  };

  // The owner takes from the front and others from the back. Returns -1 once the share is empty.
  static int claim(Share& share, bool owner) {
    uint64_t range = share.range;
    for (;;) {
      uint32_t next = range >> 32, end = uint32_t(range);
      if (next >= end) return -1;
      if (share.range.compare_exchange_weak(range, owner ? range + (1ull << 32) : range - 1)) {
        return owner ? next : end - 1;
      }
    }
  }

  // A claimed task keeps its round open, so a thread that wakes late reads the right task_.
  // The caller looks at every share. The others look only at their neighbours', or a round would cost threads squared.
  void work(int thread) {
    int done = 0;
    for (int offset = 0; offset < (thread ? std::min(threads(), 4) : threads()); offset++) {
      Share& share = shares_[(thread + offset) % threads()];
      for (int index; (index = claim(share, offset == 0)) >= 0; done++) {
        try {
          call_(task_, index);
        } catch (const std::bad_alloc&) {
          failed_ = true;
        }
      }
    }
    if (done && (unfinished_ -= done) == 0) finished_.notify();
  }

  void serve(int thread) {
    for (uint64_t seen = 0;;) {
      started_.wait([&] { return round_ != seen; });
      seen = round_;
      work(thread);
    }
  }

  std::vector<Share> shares_;
  void* task_ = nullptr;
  void (*call_)(void*, int) = nullptr;
  alignas(64) std::atomic<uint64_t> round_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  std::atomic<bool> failed_{false};
  Signal started_, finished_;
};
