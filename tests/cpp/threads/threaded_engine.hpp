#pragma once

#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "runtime/engine.hpp"

namespace bitlathe {

// Each stream is a thread. So ThreadSanitizer finds the races that a GPU would have.
class ThreadedEngine final : public Engine {
 public:
  ThreadedEngine() : Engine("threaded") {}

  // The null stream is the caller's own thread.
  static void post(Stream stream, const std::function<void()>& work) {
    stream != nullptr ? static_cast<Worker*>(stream)->post(work) : work();
  }

  [[nodiscard]] bool has_streams() const override { return true; }
  Buffer new_stream(bool /*urgent*/) override { return std::make_shared<Worker>(); }
  bool is_idle(Stream stream) override { return stream == nullptr; }
  void synchronize(Stream stream) override { future_in(mark(stream)).wait(); }
  bool has_passed(const Mark& mark) override {
    return !mark || future_in(mark).wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  Mark mark(Stream stream) override {
    const auto promise = std::make_shared<std::promise<void>>();
    Mark future = std::make_shared<std::shared_future<void>>(promise->get_future());
    post(stream, [promise] { promise->set_value(); });
    return future;
  }

  void follow(Stream stream, const Mark& mark) override {
    if (mark) post(stream, [mark] { future_in(mark).wait(); });
  }

  void queue_upload(void* to, const void* from, std::int64_t size, Stream stream) override {
    post(stream, [=] { std::memcpy(to, from, size); });
  }
  void queue_copy(void* to, const void* from, std::int64_t size, Stream stream) override {
    queue_upload(to, from, size, stream);
  }

 private:
  static std::shared_future<void> future_in(const Mark& mark) {
    return *static_cast<std::shared_future<void>*>(mark.get());
  }

  class Worker {
   public:
    void post(const std::function<void()>& work) {
      const std::scoped_lock lock(mutex_);
      queue_.push_back(work);
      posted_.notify_one();
    }

   private:
    void serve(const std::stop_token& stop) {
      for (std::unique_lock lock(mutex_); posted_.wait(lock, stop, [&] { return !queue_.empty(); }); lock.lock()) {
        const std::function<void()> work = std::move(queue_.front());
        queue_.pop_front();
        lock.unlock();
        work();
      }
    }

    std::mutex mutex_;
    std::condition_variable_any posted_;
    std::deque<std::function<void()>> queue_;
    std::jthread thread_{[this](const std::stop_token& stop) { serve(stop); }};
  };
};

class HostEngine final : public Engine {
 public:
  HostEngine() : Engine("host") {}
  [[nodiscard]] bool is_host() const override { return true; }
};

// A queue outlives its tests, and so must its engine.
inline Engine& host_engine() {
  static Engine& engine = *new HostEngine;
  return engine;
}

inline Engine& threaded_engine() {
  static Engine& engine = *new ThreadedEngine;
  return engine;
}

}  // namespace bitlathe
