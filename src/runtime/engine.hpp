#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "bitlathe/array.hpp"

namespace bitlathe {

using Buffer = std::shared_ptr<void>;  // a device's memory, aligned to at least 64 bytes
using Mark = std::shared_ptr<void>;    // a point in a stream's work; a null one has passed

using Work = std::function<void(Stream)>;  // what is queued on a stream

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Moment = std::function<Clock::time_point()>;  // waits until it has come

// The half of a device that knows no kernels: its memory and its streams. The defaults suit one with host memory.
class Engine {
 public:
  explicit Engine(std::string given_label) : label(std::move(given_label)) {}
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;

  const std::string label;  // "cuda:0"

  // Whether its memory and its threads are the host's own.
  [[nodiscard]] virtual bool is_host() const { return false; }

  // "/sys/bus/pci/devices/0000:3b:00.0" for a card whose place is known.
  [[nodiscard]] virtual std::string sysfs_folder() const { return {}; }

  virtual Buffer allocate(std::int64_t size);
  // For an array that goes to the caller, and so is where the device's `facts.memory` says.
  virtual Buffer allocate_array(std::int64_t size) { return allocate(size); }
  // For work queued on `stream` while the buffer is held. Getting and dropping it wait for nothing.
  virtual Buffer scratch(std::int64_t size, Stream /*stream*/) { return allocate(size); }
  // For many of middling size, which `allocate` would each round up to whole pages. Dropping one waits only for the
  // thread's own stream.
  virtual Buffer allocate_tightly(std::int64_t size) { return allocate(size); }
  [[nodiscard]] virtual std::int64_t tight_unit() const { return 1; }  // together they take a multiple of it
  // Host memory that `queue_upload` can read.
  virtual Buffer allocate_pinned(std::int64_t size) { return Engine::allocate(size); }

  // Addresses for up to `size` bytes, which take no memory until `commit` is called for them. Null if the device
  // cannot.
  virtual Buffer reserve(std::int64_t size) { return is_host() ? allocate(size) : nullptr; }
  virtual void commit(const Buffer& /*reserved*/, std::int64_t /*first_bytes*/) {}

  // The bytes that could still be allocated. A device that cannot tell gives the host's.
  virtual std::int64_t free_memory();

  // Whether kernels can use an array at this address. If not it is the host's, and visits for each launch.
  [[nodiscard]] virtual bool reaches(const void* /*address*/) const { return true; }

  // Each follows the stream's earlier work, and is done with the host's memory when it returns.
  virtual void upload(void* to, const void* from, std::int64_t size, Stream stream);
  virtual void download(void* to, const void* from, std::int64_t size, Stream stream) {
    upload(to, from, size, stream);
  }
  virtual void synchronize(Stream /*stream*/) {}

  // Within the device's memory, and from and to pinned memory. They are only queued, so `time` can measure them.
  virtual void queue_copy(void* to, const void* from, std::int64_t size, Stream stream) {
    upload(to, from, size, stream);
  }
  virtual void queue_upload(void* to, const void* from, std::int64_t size, Stream stream) {
    upload(to, from, size, stream);
  }

  virtual void queue_download(void* to, const void* from, std::int64_t size, Stream stream) {
    download(to, from, size, stream);
  }

  // One on which the calling thread need not wait for the other threads.
  virtual Stream thread_stream() { return nullptr; }

  // Whether it has the next six. Without them, to mark a stream or to ask if it is idle waits for it.
  [[nodiscard]] virtual bool has_streams() const { return false; }
  virtual Buffer new_stream(bool /*urgent*/) { return {}; }
  virtual bool is_idle(Stream stream) { return synchronize(stream), true; }
  virtual Mark mark(Stream stream) { return synchronize(stream), nullptr; }
  virtual bool has_passed(const Mark& /*mark*/) { return true; }
  virtual void wait_for(const Mark& mark);
  virtual void follow(Stream /*stream*/, const Mark& /*mark*/) {}  // its later work waits for the mark

  // When the device gets to this point of the stream's work.
  virtual Moment moment(Stream /*stream*/) {
    return [now = Clock::now()] { return now; };
  }

  // Whether the stream's work is being recorded as a graph, and not run.
  virtual bool is_capturing(Stream /*stream*/) { return false; }
  // If the caller is capturing the stream, the memory then lasts as long as that graph.
  virtual void keep_for_capture(const Buffer& /*memory*/, Stream /*stream*/) {}

  // A function that queues the same work at once, as a CUDA graph does.
  virtual std::function<void(Stream)> record(std::function<void(Stream)> enqueue) { return enqueue; }

  // The seconds that the work queued by `enqueue` takes.
  virtual double time(const std::function<void(Stream)>& enqueue);
};

}  // namespace bitlathe
