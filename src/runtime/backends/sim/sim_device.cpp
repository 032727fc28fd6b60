#include <cstring>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "runtime/backends/sim/cluster.hpp"
#include "runtime/backends/sim/sim.hpp"

namespace bitlathe::sim {
namespace {

class SimExecutable final : public Executable {
 public:
  explicit SimExecutable(ir::Kernel lowered) : Executable(std::move(lowered), "cpu"), program_(kernel()) {}

 private:
  void start(BoundLaunch& launch, Stream /*stream*/) const override {
    Cluster cluster(program_, launch);
    if (logging()) cluster.banks.emplace();
    const auto [width, height, depth] = launch.grid;
    for (std::int64_t block = 0; block < width * height * depth; block += kernel().cluster) {
      cluster.run({block % width, block / width % height, block / width / height});
    }
    if (cluster.banks) cluster.banks->write_to_log();
  }

  Program program_;
};

class SimDevice final : public Device {
 public:
  using Device::Device;

  Buffer allocate(std::int64_t size) override {
    Buffer buffer = Device::allocate(size);
    std::memset(buffer.get(), poison, size);
    return buffer;
  }

 private:
  std::unique_ptr<Executable> load(const Request& request) override {
    return std::make_unique<SimExecutable>(request.lowered(facts.target));
  }
};

}  // namespace

std::unique_ptr<Device> open(const std::string& name) {
  std::vector<std::string> names;
  const Target* found = nullptr;
  for (const Target& gpu : all_targets()) {
    if (gpu.has("warps") && names.emplace_back("sim" + gpu.name.substr(gpu.name.find(':'))) == name) found = &gpu;
  }
  if (found == nullptr) throw value_error("there is no device '{}'; the simulator has {}", name, join(names, ", "));
  Target target = *found;
  target.simulated = true;
  const int processors = usual_processors(target);
  return std::make_unique<SimDevice>(Device::Facts{name, "cpu", "the simulator", "", std::move(target), processors});
}

}  // namespace bitlathe::sim
