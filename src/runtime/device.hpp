#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "hardware/hardware.hpp"
#include "runtime/executable.hpp"
#include "runtime/request.hpp"

namespace bitlathe {

using Buffer = std::shared_ptr<void>;  // a device's memory, aligned to at least 64 bytes

// Somewhere that kernels run. Each kind of device has a folder of its own. The defaults suit one with host memory.
class Device {
 public:
  struct Facts {
    std::string name;    // "cuda:0"
    std::string memory;  // where its arrays are: "cpu" or its own name
    std::string model;
    std::string architecture;  // as in Hardware
    Target target;
    int processors = 1;
    std::int64_t cache_size = 0;  // of the last level, in bytes

    static Facts of(Hardware card) {
      return {
          card.name,       card.name,      std::move(card.model), std::move(card.architecture), std::move(card.target),
          card.processors, card.cache_size};
    }
  };

  explicit Device(Facts given) : facts(std::move(given)) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  const Facts facts;

  virtual Buffer allocate(std::int64_t size);
  // For an array that goes to the caller, and so is where `facts.memory` says.
  virtual Buffer allocate_array(std::int64_t size) { return allocate(size); }
  // For work queued on `stream` while the buffer is held. Getting and dropping it wait for nothing.
  virtual Buffer scratch(std::int64_t size, Stream /*stream*/) { return allocate(size); }

  // Whether kernels can use an array at this address. If not it is the host's, and visits for each launch.
  [[nodiscard]] virtual bool reaches(const void* /*address*/) const { return true; }

  // Each follows the stream's earlier work, and is done with the host's memory when it returns.
  virtual void upload(void* to, const void* from, std::int64_t size, Stream stream);
  virtual void download(void* to, const void* from, std::int64_t size, Stream stream) {
    upload(to, from, size, stream);
  }
  virtual void synchronize(Stream /*stream*/) {}

  // Within the device's memory. It is only queued, so it may be part of what `time` measures.
  virtual void queue_copy(void* to, const void* from, std::int64_t size, Stream stream) {
    upload(to, from, size, stream);
  }

  // Whether the stream's work is being recorded as a graph, and not run.
  virtual bool is_capturing(Stream /*stream*/) { return false; }

  // One on which the calling thread need not wait for the other threads.
  virtual Stream thread_stream() { return nullptr; }

  // A function that queues the same work at once, as a CUDA graph does. Each of its kernels must have run before.
  virtual std::function<void(Stream)> record(std::function<void(Stream)> enqueue) { return enqueue; }

  // The seconds that the work queued by `enqueue` takes.
  virtual double time(const std::function<void(Stream)>& enqueue);

  // A lowered kernel's binary, and a key that covers all that decides it. `offer` spares the device making it.
  struct KeyedBinary {
    std::string key;
    std::string code;
  };
  KeyedBinary binary_for(const ir::Kernel& kernel);
  void offer(KeyedBinary binary);

  // Taken from a bundle or compiled on first use, and then kept.
  const Executable& executable(const Request& request);
  [[nodiscard]] virtual bool can_compile() const { return true; }

 protected:
  // A device that has binaries overrides the last two, and one that has none the first.
  virtual std::unique_ptr<Executable> load(const Request& request);
  virtual void check_fits(const ir::Kernel& /*kernel*/) const {}
  virtual std::string compile_source(const std::string& /*source*/) { return {}; }
  // NOLINTNEXTLINE(performance-unnecessary-value-param): overrides keep it
  virtual std::unique_ptr<Executable> install(ir::Kernel /*kernel*/, const std::string& /*code*/) { return nullptr; }

 private:
  std::unique_ptr<Executable> from_bundles(const Request& request, std::string& failures);

  std::map<std::string, std::string> offered_;
  std::map<std::string, std::unique_ptr<Executable>> executables_;
};

// Guards the tables of devices and kernels. Hold it only for a look-up: a fork waits for it.
std::unique_lock<std::mutex> lock_registries();

// "cpu", "cuda", "cuda:N", the same for "hip" and "opencl", "sycl" or "sim:sm_90". Throws with the reason if there is
// no such device here.
Device& device_named(std::string_view name);

// From now on `device_named` finds it.
Device& add_device(std::unique_ptr<Device> device);

}  // namespace bitlathe
