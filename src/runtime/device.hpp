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

#include "runtime/engine.hpp"
#include "runtime/executable.hpp"
#include "runtime/hardware/hardware.hpp"
#include "runtime/request.hpp"

namespace bitlathe {

// Launches that start as one, in order. Their arguments can be changed, but not their kernels.
class KernelGraph {
 public:
  KernelGraph() = default;
  KernelGraph(const KernelGraph&) = delete;
  KernelGraph& operator=(const KernelGraph&) = delete;
  virtual ~KernelGraph() = default;

  virtual void update(std::size_t node, BoundLaunch& launch) = 0;  // starts that are queued keep what they had
  virtual void start(Stream stream) = 0;
};

// Somewhere that kernels run. Each kind of device has a folder of its own.
class Device : public Engine {
 public:
  struct Facts {
    std::string name;    // "cuda:0"
    std::string memory;  // where its arrays are: "cpu" or its own name
    std::string model;
    std::string architecture;  // as in Hardware
    Target target;
    int processors = 1;
    std::int64_t cache_size = 0;  // of the last level, in bytes
    double bandwidth = 0;         // as in Hardware

    static Facts of(Hardware card) {
      return {
          card.name,       card.name,       std::move(card.model), std::move(card.architecture), std::move(card.target),
          card.processors, card.cache_size, card.bandwidth};
    }
  };

  explicit Device(Facts given) : Engine(given.name), facts(std::move(given)) {}

  const Facts facts;

  // A copy of a static table, which is made once and lasts as long as the device.
  void* constant(std::span<const std::byte> table);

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

  // A device that has no graphs of its own starts the launches one by one.
  virtual std::unique_ptr<KernelGraph> graph_of(std::span<BoundLaunch* const> launches);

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
  std::map<const void*, Buffer> constants_;
};

// Guards the tables of devices and kernels. Hold it only for a look-up: a fork waits for it.
std::unique_lock<std::mutex> lock_registries();

// "cpu", "cuda", "cuda:N", the same for "hip" and "opencl", "sycl" or "sim:sm_90". Throws with the reason if there is
// no such device here.
Device& device_named(std::string_view name);

// Of a card of this kind, for work that is planned with no device.
const Device::Facts& usual_facts(const Target& target);

}  // namespace bitlathe
